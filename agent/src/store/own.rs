//! Reads the store's own files, such as receipts, from any kind of store.

use std::fs::File;
use std::io::Read;

use super::settings::{Place, Store};
use crate::error::{Code, Context, Kind, Result};
use crate::os::parallel;
use crate::protocol::Check;
use crate::s3::Object;

impl Store {
    /// Gives `read` the index and the bytes of each. A damaged one gives an error of its own.
    pub(crate) fn read_own<R: Send>(
        &self,
        objects: &[Object],
        check: Check,
        read: impl Fn(usize, &mut dyn Read) -> Result<R> + Sync,
    ) -> Result<Vec<Result<R>>> {
        let open = |index, content: &mut dyn Read| match read(index, content) {
            Err(error) if error.kind != Kind::Permanent => Err(error),
            outcome => Ok(outcome),
        };
        match &self.place {
            Place::Directory(top) => parallel::map(
                &Vec::from_iter(objects.iter().enumerate()),
                || (),
                |(), &(index, object)| {
                    check()?;
                    let path = top.join(&object.path);
                    open(index, &mut File::open(&path).at("open", &path)?)
                },
            ),
            Place::S3(bucket) => {
                let read = bucket.client(check).read(objects, open)?.into_iter();
                // Only what will never be readable as it is may pass for damage.
                let sort = |outcome: Result<_>| match outcome {
                    Err(error) if matches!(error.code, Code::Missing | Code::Archived) => {
                        Ok(Err(error))
                    }
                    outcome => outcome,
                };
                read.map(sort).collect()
            }
        }
    }
}
