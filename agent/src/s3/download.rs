//! Reads an object or a range of it. All its bytes are of one version, however often it resumes.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::mpsc;
use std::thread;

use ureq::BodyReader;
use ureq::http::Method;

use super::bucket::Client;
use super::errors::{Stop, changed};
use super::request::{Fault, Request, Response, Tries, header, needed};
use crate::error::{Error, Result};
use crate::os::parallel;

/// One connection gets about 100 MB/s from S3, so a large object alone is read through several.
const CONNECTIONS: usize = 4;
const PIECE: u64 = 8 << 20;

/// One version of an object.
#[derive(Clone)]
pub struct Version {
    pub etag: String,
    /// Of the whole object.
    pub size: u64,
    /// Of the revision in it, if its writer noted that.
    pub sequence: Option<u64>,
}

struct Download<'a> {
    client: Client<'a>,
    path: &'a str,
    etag: &'a str,
    /// What is still to come.
    rest: Range<u64>,
    body: Option<BodyReader<'static>>,
}

impl Client<'_> {
    /// Gives `read` the bytes. If they break off, that is the result, whatever `read` made of it.
    pub fn download<R>(
        self,
        path: &str,
        range: Option<Range<u64>>,
        alone: bool,
        read: impl FnOnce(&Version, &mut dyn Read) -> Result<R>,
    ) -> Result<R, Stop> {
        let (version, body) = self.get(path, range.as_ref(), None)?;
        let all = range.unwrap_or(0..u64::MAX);
        let all = all.start.min(version.size)..all.end.min(version.size);
        let download = |rest, body| Download {
            client: self,
            path,
            etag: &version.etag,
            rest,
            body,
        };
        let read_from = |next: &mut dyn FnMut(&mut [u8]) -> Result<usize, Stop>| {
            let mut watched = Watched { next, stop: None };
            let result = read(&version, &mut watched);
            watched.stop.map_or_else(|| Ok(result?), Err)
        };
        if !alone || all.end - all.start <= PIECE * CONNECTIONS as u64 {
            let mut download = download(all, Some(body));
            return read_from(&mut |buffer| download.next(buffer));
        }

        drop(body);
        let starts = all.clone().step_by(PIECE as usize);
        let piece = |start: u64| download(start..all.end.min(start + PIECE), None).whole();
        thread::scope(|scope| {
            let connections = Result::<Vec<_>>::from_iter((0..CONNECTIONS).map(|connection| {
                let (sender, pieces) = mpsc::sync_channel(0);
                let mut starts = starts.clone().skip(connection).step_by(CONNECTIONS);
                let fetch = move || starts.all(|start| sender.send(piece(start)).is_ok());
                parallel::spawn(scope, fetch).map(|_| pieces)
            }))?;
            let mut pieces = connections
                .iter()
                .cycle()
                .map_while(|connection| connection.recv().ok());
            let mut ready = io::Cursor::new(Vec::new());
            read_from(&mut |buffer| {
                if ready.position() == ready.get_ref().len() as u64 {
                    ready = io::Cursor::new(pieces.next().transpose()?.unwrap_or_default());
                }
                Ok(ready.read(buffer).unwrap_or(0))
            })
        })
    }

    fn get(
        self,
        path: &str,
        range: Option<&Range<u64>>,
        etag: Option<&str>,
    ) -> Result<(Version, BodyReader<'static>), Stop> {
        let mut request = Request::new(Method::GET, Some(path));
        if let Some(Range { start, end }) = range {
            request = request.header("range", format!("bytes={start}-{}", end - 1));
        }
        if let Some(etag) = etag {
            request = request.header("if-match", etag);
        }
        let (version, body) = self.send(request, |response| {
            let version = Version::of(&response, range.map_or(0, |range| range.start))?;
            Ok((version, response.into_body().into_reader()))
        })?;
        // Not every server obeys the condition.
        if etag.is_some_and(|etag| etag != version.etag) {
            return Err(Stop::Object(changed(&self.url(path))));
        }
        Ok((version, body))
    }
}

impl Version {
    /// The answer's body must begin at `start`.
    fn of(response: &Response, start: u64) -> Result<Self, Fault> {
        let size = match header(response, "content-range") {
            Some(range) => range
                .strip_prefix(&format!("bytes {start}-"))
                .and_then(|rest| Some(rest.split_once('/')?.1)),
            None => header(response, "content-length").filter(|_| start == 0),
        };
        let wrong = || Fault::Broken("the answer isn't the range that was asked for".into());
        Ok(Self {
            size: size.and_then(|size| size.parse().ok()).ok_or_else(wrong)?,
            etag: needed(response, "etag")?.into(),
            sequence: header(response, SEQUENCE).and_then(|number| number.parse().ok()),
        })
    }
}

impl Download<'_> {
    /// Zero only at the end.
    fn next(&mut self, buffer: &mut [u8]) -> Result<usize, Stop> {
        let (client, mut tries) = (self.client, Tries::default());
        let most = (self.rest.end - self.rest.start).min(buffer.len() as u64) as usize;
        if most == 0 {
            return Ok(0);
        }
        loop {
            (client.check)()?;
            let mut body = match self.body.take() {
                Some(body) => body,
                None => client.get(self.path, Some(&self.rest), Some(self.etag))?.1,
            };
            let why = match body.read(&mut buffer[..most]) {
                Ok(0) => "the answer ends too early".into(),
                Ok(count) => {
                    self.rest.start += count as u64;
                    if self.rest.is_empty() {
                        // Only a body that was read to its end frees the connection for reuse.
                        let _ = body.read(&mut [0]);
                    }
                    self.body = Some(body);
                    return Ok(count);
                }
                Err(error) => error.to_string(),
            };
            if !tries.pause() {
                return Err(client.unreadable(self.path, &why));
            }
        }
    }

    fn whole(mut self) -> Result<Vec<u8>, Stop> {
        let (mut bytes, mut filled) = (vec![0; (self.rest.end - self.rest.start) as usize], 0);
        while filled < bytes.len() {
            filled += self.next(&mut bytes[filled..])?;
        }
        Ok(bytes)
    }
}

/// Remembers a failure, which a parser would take for damage.
struct Watched<'a> {
    next: &'a mut dyn FnMut(&mut [u8]) -> Result<usize, Stop>,
    stop: Option<Stop>,
}

impl Read for Watched<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stop.take().map_or_else(|| (self.next)(buffer), Err);
        count.map_err(|stop| io::Error::other(Error::from(self.stop.insert(stop).clone())))
    }
}

pub const SEQUENCE: &str = "x-amz-meta-shotrelay-sequence";
