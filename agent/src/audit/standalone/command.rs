//! `shotrelay-agent check`, for a node that has nothing else of shotrelay's.

use std::io::{self, BufWriter, Write};

use serde_json::json;

use super::report::{Finding, Report};
use super::run;
use crate::error::{Code, Context, Error, Result};
use crate::protocol::Call;
use crate::s3::login::login_from_environment;
use crate::store::damage::Flaw;
use crate::store::settings::Store;

#[derive(clap::Args)]
pub struct Flags {
    /// The store's top directory, or its s3:// url.
    store: String,
    /// Print a list for `b3sum --check` instead, with paths below the store.
    #[arg(long)]
    b3sum: bool,
    /// Ignored. Scripts may still give it.
    #[arg(long, hide = true, value_name = "PATH")]
    s5cmd: Option<String>,
    /// For a store in S3. Left out: $AWS_ENDPOINT_URL, or AWS itself if $AWS_REGION is set.
    #[arg(long, value_name = "URL")]
    endpoint_url: Option<String>,
}

/// Fails if anything is missing or damaged.
pub fn check(flags: &Flags) -> Result<()> {
    let call = Call::detached();
    let store = describe(flags)?;
    let mut out = BufWriter::new(io::stdout().lock());
    let [mut damaged, mut unknown, mut unreadable, mut lost] = [0u64; 4];
    let totals = run(&store, flags.b3sum, &call, &mut |report| {
        match report {
            Report::Line(line) => writeln!(out, "{line}"),
            Report::Unlisted(path, why) => {
                writeln!(io::stderr(), "left out {}: {why}", printable(&path))
            }
            Report::Finding(finding) => {
                *match finding.flaw {
                    Flaw::Unknown => &mut unknown,
                    Flaw::Unreadable => &mut unreadable,
                    // No repair brings an older revision back, so it doesn't fail the check.
                    Flaw::Superseded => &mut lost,
                    _ => &mut damaged,
                } += 1;
                let to: &mut dyn Write = match flags.b3sum {
                    true => &mut io::stderr(),
                    false => &mut out,
                };
                writeln!(to, "{}", line(&finding))
            }
        }
        .context(|| "print the result")
    })?;
    out.flush().context(|| "print the result")?;
    if !flags.b3sum {
        let (files, bytes) = (totals.files, totals.bytes);
        eprintln!("Checked {files} files, {bytes} bytes: {damaged} damaged, {unknown} unknown.");
        if lost > 0 {
            eprintln!("Older revisions that are lost: {lost}.");
        }
    }
    if damaged > 0 {
        return Err(Error::damaged(format!(
            "{store} is damaged; `shotrelay audit SITE --full --repair` repairs it"
        )));
    }
    if unreadable > 0 {
        let message = format!("not all of {store} could be read; the list says why");
        return Err(Error::permanent(Code::Unreadable, message));
    }
    if unknown > 0 && totals.files == 0 {
        return Err(Error::damaged(format!(
            "{store} has no receipts to check its files by; `shotrelay audit SITE --repair` \
             writes them again"
        )));
    }
    Ok(())
}

fn describe(flags: &Flags) -> Result<Store> {
    let given = if flags.store.starts_with("s3://") {
        let login = login_from_environment(flags.endpoint_url.clone())?;
        json!({"path": flags.store.trim_end_matches('/'), "s3": login})
    } else {
        let path = crate::protocol::paths::expand_home(&flags.store);
        let path = std::path::absolute(&path).at("find", &path)?;
        json!({"path": path.to_string_lossy()})
    };
    serde_json::from_value(given).map_err(|e| Error::bad_request(e.to_string()))
}

fn line(finding: &Finding) -> String {
    let (flaw, folder) = match finding.flaw {
        Flaw::Missing => ("missing", finding.source.as_ref()),
        Flaw::Corrupt => ("corrupt", finding.source.as_ref()),
        Flaw::Unreadable => ("unreadable", finding.source.as_ref()),
        Flaw::Superseded => ("superseded", finding.source.as_ref()),
        Flaw::Unknown => ("unknown", None),
        Flaw::Receipt => ("receipt", None),
    };
    let folder = folder.map_or(String::new(), |source| format!("{source}/"));
    let name = printable(&finding.name);
    format!("{flaw} {folder}{name}: {}", finding.reason)
}

/// One line in which no name can move the cursor.
fn printable(name: &[u8]) -> String {
    let mut text = String::new();
    for chunk in name.utf8_chunks() {
        for char in chunk.valid().chars() {
            match char.is_control() {
                true => text.extend(char.escape_default()),
                false => text.push(char),
            }
        }
        text.push_str(&chunk.invalid().escape_ascii().to_string());
    }
    text
}
