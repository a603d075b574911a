//! Lines for `b3sum --check`, which is run at the store's top.

use blake3::Hash;

use super::report::Report;
use crate::volume::key::Key;

pub fn line(path: Vec<u8>, hash: &Hash) -> Report {
    match str::from_utf8(&path) {
        // Old versions know no escape for a carriage return, and new ones drop a raw one there.
        Ok(text) if text.ends_with('\r') || text.contains('\u{fffd}') => unlisted(path),
        Ok(text) if text.contains(['\\', '\n']) => {
            let escaped = text.replace('\\', r"\\").replace('\n', r"\n");
            Report::Line(format!("\\{hash}  {escaped}"))
        }
        Ok(text) => Report::Line(format!("{hash}  {text}")),
        Err(_) => unlisted(path),
    }
}

fn unlisted(path: Vec<u8>) -> Report {
    Report::Unlisted(Key(path), "b3sum can't take its name".into())
}
