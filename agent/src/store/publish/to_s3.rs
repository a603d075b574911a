//! Publishes into S3, as one object for each file or as the image.

use std::collections::{BTreeMap, HashMap};

use super::context::{Published, Publishing};
use super::put_objects::{Content, Item, Putting};
use super::turn::Turn;
use crate::error::{Error, Result};
use crate::os::stat::FileKind;
use crate::s3::body::Bytes;
use crate::s3::bucket::Bucket;
use crate::store::layout::image_path;
use crate::store::receipts::Receipts;
use crate::volume::key::Key;

pub fn publish_files(publishing: &Publishing, bucket: &Bucket) -> Result<Published> {
    let &Publishing { check, call, .. } = publishing;
    let image = &publishing.arrived.image(check)?;
    let files = &image.manifest.files;
    let right = image.check_files(check, call)?;
    let wrong = || Error::damaged("its BLAKE3 hash in the image isn't the manifest's");
    let mut outcomes: Vec<_> = right
        .iter()
        .map(|right| right.then_some(()).ok_or_else(wrong))
        .collect();

    let receipts = publishing.lock()?;
    let turn = Turn::take(bucket.client(check), &image.manifest.source)?;
    let revisions = Vec::from_iter(files);
    let mut late = publishing.late(&receipts, &revisions)?;
    // An empty directory is only in the receipt.
    let sent = |&index: &usize| right[index] && files[index].kind != FileKind::Directory;
    let indexes: Vec<_> = (0..files.len()).filter(sent).collect();
    let copies = publishing.bases.copies.iter();
    let lenders = HashMap::<_, _>::from_iter(copies.map(|copy| (copy.file.id, &copy.file.key)));
    let items = indexes.iter().map(|&index| {
        let (file, hash) = (&files[index], files[index].blake3);
        let lender = *lenders.get(&file.id).unwrap_or(&&file.key);
        Item {
            path: bucket.path_of(&image.manifest.source, &file.key),
            content: Content {
                size: file.size,
                hash,
            },
            offset: file.offset,
            lender: file
                .is_borrowed()
                .then(|| bucket.path_of(&image.manifest.source, lender)),
            sequence: Some(file.sequence),
            late: late[index],
        }
    });
    let mut items: Vec<_> = items.collect();
    let placed = Putting::new(bucket.client(check), image, call)?.place(
        &mut items,
        turn.as_ref(),
        |items| {
            let receipts = Receipts::list(publishing.store, &image.manifest.source, check)?;
            let late = receipts.late(&revisions)?;
            for (item, &index) in items.iter_mut().zip(&indexes) {
                item.late |= late[index];
            }
            Ok(())
        },
    )?;

    let mut escaped = BTreeMap::new();
    for ((index, item), outcome) in indexes.into_iter().zip(items).zip(placed) {
        late[index] = item.late;
        if outcome.is_ok() && *files[index].key != *item.path.as_bytes() {
            escaped.insert(files[index].key.clone(), Key(item.path.into()));
        }
        outcomes[index] = outcome;
    }
    turn.iter().try_for_each(Turn::confirm)?;
    publishing.record_files(&receipts, outcomes, &late, escaped)
}

pub fn publish_volume(publishing: &Publishing, bucket: &Bucket) -> Result<Published> {
    let &Publishing { check, call, .. } = publishing;
    let image = &publishing.arrived.image(check)?;
    let size = image.verify(check, call)?;
    let putting = Putting::new(bucket.client(check), image, call)?;
    let item = Item {
        path: image_path(image.manifest.campaign.as_ref(), &image.manifest.volume),
        content: Content::of(&mut Bytes::File(&image.file, 0).reader(&(0..size), check))?,
        offset: 0,
        lender: None,
        sequence: None,
        late: false,
    };
    for outcome in putting.place(&mut [item], None, |_| Ok(()))? {
        outcome?;
    }
    publishing.record_volume()
}
