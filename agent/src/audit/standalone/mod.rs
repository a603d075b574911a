//! A store's check of itself, by its receipts and shot records. It needs no catalog.

pub mod b3sum;
pub mod command;
pub mod concurrent_publishes;
pub mod history;
pub mod partitions;
pub mod report;
pub mod source;

use serde::Deserialize;

use self::report::{Finding, Report, Reporter, Totals};
use self::source::Source;
use super::list::belongs_at_top;
use super::reader::Reader;
use crate::error::Result;
use crate::protocol::Call;
use crate::store::layout::OWN;
use crate::store::settings::Store;
use crate::volume::key::Key;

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
    let reader = Reader::new(store, None, call)?;
    let top = store.names("", call)?;
    let sources = store.names(&format!("{OWN}/receipts/"), call)?;
    let mut totals = Totals::default();
    for folder in &sources {
        if let Some(name) = str::from_utf8(folder)
            .ok()
            .and_then(|f| f.strip_suffix('/'))
        {
            Source::new(&reader, name, format, b3sum)?.check(&mut totals, report)?;
        }
    }
    let known = |name: &Key| b3sum || belongs_at_top(name) || sources.contains(name);
    for name in top.into_iter().filter(|name| !known(name)) {
        report(Report::Finding(Finding::unknown(None, name)))?;
    }
    store.existing(call).map(|_| totals)
}
