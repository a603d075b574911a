//! Writes an object, in parts if it is large. It appears complete or not at all.

use std::io::{self, Read};
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use fast_md5::Md5;
use quick_xml::escape::escape;
use serde::Deserialize;
use ureq::http::Method;

use super::body::Bytes;
use super::bucket::Client;
use super::download::{SEQUENCE, Version};
use super::errors::{Stop, outcome};
use super::request::{Request, needed, xml};
use crate::error::{Code, Context, Outcome, Result};
use crate::os::parallel;
use crate::protocol::Check;

const PART: u64 = 16 << 20;
const COPIED_PART: u64 = 256 << 20;
/// S3's limit.
const MOST_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 4;

#[derive(Clone, Copy)]
pub enum Source<'a> {
    Here(Bytes<'a>),
    /// One that the server copies itself, unless it is another version by then.
    Object(&'a str, &'a Version),
}

/// What the path must hold at the moment of the write.
#[derive(Clone, Copy)]
pub enum Over<'a> {
    Anything,
    Nothing,
    Version(&'a Version),
}

pub struct Upload<'a> {
    pub path: &'a str,
    pub source: Source<'a>,
    pub size: u64,
    pub over: Over<'a>,
    pub sequence: Option<u64>,
    /// Has the last word, at a point from which `abort_uploads` can still stop the write.
    pub confirm: Option<Check<'a>>,
}

#[derive(Deserialize)]
struct Started {
    #[serde(rename = "UploadId")]
    id: String,
}

#[derive(Deserialize)]
struct Unfinished {
    #[serde(rename = "Upload", default)]
    uploads: Vec<Started>,
}

#[derive(Deserialize)]
struct Tagged {
    #[serde(rename = "ETag")]
    etag: String,
}

impl<'a> From<Option<&'a Version>> for Over<'a> {
    fn from(found: Option<&'a Version>) -> Self {
        found.map_or(Self::Nothing, Self::Version)
    }
}

impl<'a> Upload<'a> {
    fn described(&self, request: Request<'a>) -> Request<'a> {
        let request = request.header("content-type", "application/octet-stream");
        match self.sequence {
            Some(sequence) => request.header(SEQUENCE, sequence.to_string()),
            None => request,
        }
    }

    fn conditional<'r>(&self, request: Request<'r>) -> Request<'r> {
        match self.over {
            Over::Anything => request,
            Over::Nothing => request.header("if-none-match", "*"),
            // Ceph takes it only without its quotes here.
            Over::Version(old) => request.header("if-match", old.etag.trim_matches('"')),
        }
    }
}

impl Client<'_> {
    /// `advance` is told of the bytes that have arrived.
    pub fn upload(self, upload: &Upload, advance: &(dyn Fn(u64) + Sync)) -> Result<(), Stop> {
        let &Upload { source, size, .. } = upload;
        let request = |method| Request::new(method, Some(upload.path));
        let part_size = size.div_ceil(MOST_PARTS).max(match source {
            Source::Here(_) => PART,
            Source::Object(..) => COPIED_PART,
        });
        if size <= part_size && upload.confirm.is_none() {
            let mut request = upload.conditional(upload.described(request(Method::PUT)));
            if upload.sequence.is_some() && matches!(source, Source::Object(..)) {
                request = request.header("x-amz-metadata-directive", "REPLACE");
            }
            return self
                .send_range(request, source, 0..size)
                .map(|_| advance(size));
        }

        let start = upload.described(request(Method::POST).query("uploads", ""));
        let Started { id } = self.send(start, xml)?;
        let request = |method| request(method).query("uploadId", &id);
        let finish = || {
            let starts = Vec::from_iter((0..size.max(1)).step_by(part_size as usize));
            let parts = parallel::map_on(PARTS_AT_ONCE, &starts, |&start| {
                let (number, len) = (start / part_size + 1, part_size.min(size - start));
                let request = request(Method::PUT).query("partNumber", &number.to_string());
                let etag = self.send_range(request, source, start..start + len);
                advance(len);
                outcome(etag.map(|etag| {
                    let etag = escape(etag);
                    format!("<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>")
                }))
            })?;
            let parts = Result::<String>::from_iter(parts).map_err(Stop::Object)?;
            upload.confirm.map_or(Ok(()), |confirm| confirm())?;
            let list = format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>");
            let mut request = upload.conditional(request(Method::POST));
            request.body = Some((Bytes::Memory(list.as_bytes()), 0..list.len() as u64));
            self.send(request, xml::<Tagged>).map(drop)
        };
        finish().inspect_err(|_| {
            // Its parts cost money, so they go even if the call was cancelled.
            let client = self.bucket.client(&|| Ok(()));
            let _ = client.send(request(Method::DELETE), |_| Ok(()));
        })
    }

    /// Stops the uploads in parts to this path. The outcome is bad if they can't be listed.
    pub fn abort_uploads(self, path: &str) -> Result<Outcome> {
        let key = format!("{}{path}", self.bucket.prefix);
        let list = Request::new(Method::GET, None).query("uploads", "");
        let uploads = match outcome(self.send(list.query("prefix", &key), xml))? {
            Ok(Unfinished { uploads }) => uploads,
            Err(error) => return Ok(Err(error)),
        };
        for Started { id } in uploads {
            let abort = Request::new(Method::DELETE, Some(path)).query("uploadId", &id);
            match outcome(self.send(abort, |_| Ok(())))? {
                // It has ended, or belongs to a longer path.
                Err(error) if error.code == Code::Changed => {}
                aborted => aborted?,
            }
        }
        Ok(Ok(()))
    }

    /// Returns the ETag that the server gave it.
    fn send_range<'r>(
        self,
        request: Request<'r>,
        source: Source<'r>,
        range: Range<u64>,
    ) -> Result<String, Stop> {
        match source {
            Source::Here(bytes) => {
                let md5 = md5(&mut bytes.reader(&range, self.check));
                let mut request = request.header("content-md5", md5.context(|| "read an image")?);
                request.body = Some((bytes, range));
                self.send(request, |response| Ok(needed(&response, "etag")?.into()))
            }
            Source::Object(path, version) => {
                let mut request = request
                    .header("x-amz-copy-source", self.encoded(Some(path)))
                    .header("x-amz-copy-source-if-match", &version.etag);
                if range != (0..version.size) {
                    let range = format!("bytes={}-{}", range.start, range.end - 1);
                    request = request.header("x-amz-copy-source-range", range);
                }
                Ok(self.send(request, xml::<Tagged>)?.etag)
            }
        }
    }
}

fn md5(bytes: &mut dyn Read) -> io::Result<String> {
    let (mut md5, mut buffer) = (Md5::new(), [0; 1 << 16]);
    loop {
        match bytes.read(&mut buffer)? {
            0 => return Ok(BASE64_STANDARD.encode(md5.finalize())),
            count => md5.update(&buffer[..count]),
        }
    }
}
