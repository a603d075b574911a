//! Publishes into S3, as one object for each file or as the image.

use std::collections::BTreeMap;

use super::Bucket;
use super::put::{Content, From, Item, Putting};
use crate::error::{Code, Error, Result};
use crate::key::Key;
use crate::store::publish::{Published, Publishing};
use crate::store::volumes::image_path;
use crate::volume::manifest::FileKind;

pub fn publish_files(publishing: &Publishing, bucket: &Bucket) -> Result<Published> {
    let &Publishing {
        image, check, call, ..
    } = publishing;
    let files = &image.manifest.files;
    let right = image.check_files(&|_, _| Ok(()), check, call)?;
    let wrong = || Error::damaged("its BLAKE3 hash in the image isn't the manifest's");
    let mut outcomes: Vec<_> = right
        .iter()
        .map(|right| right.then_some(()).ok_or_else(wrong))
        .collect();

    let receipts = publishing.lock()?;
    let late = receipts.late(&Vec::from_iter(files))?;
    // s5cmd can't put a folder marker, so an empty directory is only in the receipt.
    let sent = |&index: &usize| right[index] && files[index].kind != FileKind::Directory;
    let indexes: Vec<_> = (0..files.len()).filter(sent).collect();
    let items = indexes.iter().map(|&index| {
        let (file, hash) = (&files[index], files[index].blake3);
        let item = Item {
            path: bucket.path_of(&image.manifest.source, &file.key),
            content: Content {
                size: file.size,
                hash,
            },
            from: From::Image(file.offset),
        };
        (item, late[index])
    });
    let items: Vec<_> = items.collect();
    let placed = Putting::new(bucket.client(check), image, call).place(&items)?;

    let mut escaped = BTreeMap::new();
    for ((index, (item, _)), outcome) in indexes.into_iter().zip(items).zip(placed) {
        if outcome.is_ok() && *files[index].key != *item.path.as_bytes() {
            escaped.insert(files[index].key.clone(), Key(item.path.into()));
        }
        outcomes[index] = outcome;
    }
    publishing.record_files(&receipts, outcomes, &late, escaped)
}

pub fn publish_volume(publishing: &Publishing, bucket: &Bucket) -> Result<Published> {
    let &Publishing {
        image, check, call, ..
    } = publishing;
    let size = image.verify(&|_, _| Ok(()), check, call)?;
    let putting = || Putting::new(bucket.client(check), image, call);
    let item = Item {
        path: image_path(image.manifest.campaign.as_ref(), &image.manifest.volume),
        content: Content::of(&mut putting().slice(0, size))?,
        from: From::Image(0),
    };
    for outcome in putting().place(&[(item, false)])? {
        outcome.map_err(|reason| {
            Error::passing(
                Code::S3Unavailable,
                format!("{}: {reason}", image.manifest.volume),
            )
        })?;
    }
    publishing.record_volume()
}
