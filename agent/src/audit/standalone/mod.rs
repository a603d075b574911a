//! A store's check of itself, by its receipts and shot records. It needs no catalog.

pub mod b3sum;
pub mod command;
pub mod concurrent_publishes;
pub mod partitions;
pub mod source;

use serde::{Deserialize, Serialize};

use self::source::Source;
use super::Flaw;
use super::list::belongs_at_top;
use super::reader::Shelf;
use crate::error::Result;
use crate::protocol::Call;
use crate::spool::read_rate::Throttle;
use crate::store::{OWN, Store};
use crate::volume::key::Key;

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Report {
    Finding(Finding),
    /// Of a list for `b3sum --check`, without its newline.
    Line(String),
    /// A path that the list can't have, and why.
    Unlisted(Key, String),
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    flaw: Flaw,
    source: Option<String>,
    /// A key. For an unknown file or a receipt, its path below the store.
    name: Key,
    reason: String,
}

#[derive(Default, Serialize)]
pub struct Totals {
    files: u64,
    bytes: u64,
}

type Reporter<'a> = &'a mut dyn FnMut(Report) -> Result<()>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    b3sum: bool,
}

pub fn serve(args: Args, call: &Call) -> Result<Totals> {
    run(&args.store, args.b3sum, call, &mut |report| {
        call.event(&report);
        Ok(())
    })
}

/// With `b3sum`, it reports a list in place of checking the files.
fn run(store: &Store, b3sum: bool, call: &Call, report: Reporter) -> Result<Totals> {
    let format = store.existing(call)?.store_format;
    let shelf = Shelf::new(store, Throttle::open(None)?, call);
    let top = shelf.names("")?;
    let sources = shelf.names(&format!("{OWN}/receipts/"))?;
    let mut totals = Totals::default();
    for folder in &sources {
        if let Some(name) = str::from_utf8(folder)
            .ok()
            .and_then(|f| f.strip_suffix('/'))
        {
            Source::new(&shelf, name, format, b3sum)?.check(&mut totals, report)?;
        }
    }
    let known = |name: &Key| b3sum || belongs_at_top(name) || sources.contains(name);
    for name in top.into_iter().filter(|name| !known(name)) {
        report(Report::Finding(Finding::unknown(None, name)))?;
    }
    store.existing(call).map(|_| totals)
}

impl Finding {
    fn unknown(source: Option<&str>, name: Key) -> Self {
        Self {
            flaw: Flaw::Unknown,
            source: source.map(Into::into),
            name,
            reason: "no receipt names it".into(),
        }
    }
}
