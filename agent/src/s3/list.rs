//! Lists objects, and asks for their sizes.

use aws_smithy_types::DateTime;
use aws_smithy_types::date_time::Format;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use ureq::http::Method;

use super::bucket::Client;
use super::errors::Stop;
use super::objects::REQUESTS_AT_ONCE;
use super::request::{Fault, Request, Response, needed, xml};
use crate::error::{Code, Result};
use crate::os::parallel;

const PAGE: u32 = 1000;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Listed {
    /// Below the store.
    #[serde(rename = "Key", alias = "Prefix")]
    path: String,
    #[serde(default)]
    pub size: u64,
    /// RFC 3339, in UTC.
    #[serde(default)]
    pub last_modified: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page {
    #[serde(default)]
    contents: Vec<Listed>,
    #[serde(default)]
    common_prefixes: Vec<Listed>,
    is_truncated: bool,
    next_continuation_token: Option<String>,
    encoding_type: Option<String>,
}

impl Client<'_> {
    /// Gives `found` the path below `directory` and the size of all that matches a pattern there.
    /// One that ends in `/` matches a directory's entries, and one that ends in `*` any depth.
    pub fn list_below(
        self,
        directory: &str,
        patterns: &[String],
        mut found: impl FnMut(&str, u64),
    ) -> Result<()> {
        self.try_list_below(directory, patterns, |path, size| {
            found(path, size);
            Ok(())
        })
    }

    /// As `list_below`, until `found` fails.
    pub fn try_list_below(
        self,
        directory: &str,
        patterns: &[String],
        mut found: impl FnMut(&str, u64) -> Result<()>,
    ) -> Result<()> {
        let page = |pattern: &str, token: Option<&str>| {
            let start = pattern.strip_suffix('*');
            let prefix = format!("{directory}{}", start.unwrap_or(pattern));
            self.page(&prefix, start.is_some(), PAGE, token)
        };
        for patterns in patterns.chunks(REQUESTS_AT_ONCE) {
            let firsts = parallel::map_on(REQUESTS_AT_ONCE, patterns, |one| page(one, None))?;
            for (pattern, mut this) in patterns.iter().zip(firsts) {
                loop {
                    for listed in this.contents.iter().chain(&this.common_prefixes) {
                        if let Some(path) = listed.path.strip_prefix(directory) {
                            found(path, listed.size)?;
                        }
                    }
                    if !this.is_truncated {
                        break;
                    }
                    this = page(pattern, this.next_continuation_token.as_deref())?;
                }
            }
        }
        Ok(())
    }

    /// None where there is no object.
    pub fn heads(self, paths: &[&str]) -> Result<Vec<Option<Listed>>> {
        parallel::map_on(REQUESTS_AT_ONCE, paths, |&path| {
            let request = Request::new(Method::HEAD, Some(path));
            match self.send(request, |response| Listed::of(path, &response)) {
                Ok(head) => Ok(Some(head)),
                Err(Stop::Object(error)) if error.code == Code::Missing => Ok(None),
                Err(Stop::Call(error)) if error.code != Code::S3Refused => Err(error),
                // The answer to HEAD gives no reason, even for an expired token. A listing does.
                Err(_) => self.first_listed(path),
            }
        })
    }

    /// The object at `path`, by a listing.
    pub fn first_listed(self, path: &str) -> Result<Option<Listed>> {
        let mut listed = self.page(path, true, 1, None)?.contents.into_iter();
        Ok(listed.find(|listed| listed.path == path))
    }

    fn page(self, prefix: &str, deep: bool, most: u32, token: Option<&str>) -> Result<Page> {
        let mut request = Request::new(Method::GET, None)
            .query("list-type", "2")
            .query("encoding-type", "url")
            .query("max-keys", &most.to_string())
            .query("prefix", &format!("{}{prefix}", self.bucket.prefix));
        if !deep {
            request = request.query("delimiter", "/");
        }
        if let Some(token) = token {
            request = request.query("continuation-token", token);
        }
        let mut page = self.send(request, |response| {
            let page: Page = xml(response)?;
            let next = page.next_continuation_token.as_deref();
            // Taking this for the end would make the rest of the store look missing.
            if page.is_truncated && next.is_none_or(|next| next.is_empty() || Some(next) == token) {
                return Err(Fault::Broken("the listing ends too early".into()));
            }
            Ok(page)
        })?;
        for Listed { path, .. } in page.contents.iter_mut().chain(&mut page.common_prefixes) {
            if page.encoding_type.as_deref() == Some("url") {
                let spaced = path.replace('+', " ");
                *path = percent_decode_str(&spaced).decode_utf8_lossy().into();
            }
            if let Some(below) = path.strip_prefix(&self.bucket.prefix) {
                *path = below.into();
            }
        }
        Ok(page)
    }
}

impl Listed {
    fn of(path: &str, response: &Response) -> Result<Self, Fault> {
        let size = needed(response, "content-length")?.parse().ok();
        let time = DateTime::from_str(needed(response, "last-modified")?, Format::HttpDate);
        let time = time.ok().and_then(|time| time.fmt(Format::DateTime).ok());
        let invalid = || Fault::Broken("the answer's size or time is not valid".into());
        let (size, last_modified) = size.zip(time).ok_or_else(invalid)?;
        Ok(Self {
            path: path.into(),
            size,
            last_modified,
        })
    }
}
