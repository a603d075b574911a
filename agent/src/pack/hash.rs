//! `hash`: reads and hashes a source's files, and writes nothing.

use serde::{Deserialize, Serialize};

use super::expected::{self, Expected};
use super::lay_out::sort_out;
use crate::error::Result;
use crate::protocol::paths::Absolute;
use crate::protocol::{Call, Failed};
use crate::source;
use crate::spool::read_rate::{ReadRate, Throttle};
use crate::transit::pass::Pass;
use crate::transit::reader::Reader;
use crate::volume::entry::Entry;
use crate::volume::input::ReadFrom;
use crate::volume::manifest;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    root: Absolute,
    #[serde(default)]
    follow: bool,
    files: Vec<Entry>,
    read_rate: Option<ReadRate>,
}

#[derive(Serialize)]
pub struct Hashed {
    hashes: Vec<(u64, String)>,
    left_out: Vec<Failed>,
}

pub fn hash(args: Args, call: &Call) -> Result<Hashed> {
    manifest::check_count(args.files.len())?;
    let from = ReadFrom::Source(source::open_root(&args.root)?, args.follow);
    let files = args.files.iter().map(|entry| entry.file.clone()).collect();
    let (mut files, mut left_out) = sort_out(files, Some(&from), call)?;
    manifest::lay_out(&mut files)?;
    let (expected, check) = (Expected::of(&args.files), &|| call.check());
    let reader = &Reader::of_files(from, files.clone());
    let pass = Pass {
        checksums: expected.checksums(&files),
        throttle: Some(&Throttle::open(args.read_rate.as_ref())?),
        ..Pass::new(reader, check, call)
    };
    let (good, bad) = expected.judge(&files, pass.run()?.hashes, false);
    left_out.extend(bad);
    Ok(Hashed {
        hashes: expected::hashes(&good),
        left_out,
    })
}
