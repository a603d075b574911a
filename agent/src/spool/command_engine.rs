//! The operations of the `command` engine, where an existing tool writes `image.part`.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use blake3::Hash;
use serde::{Deserialize, Serialize};

use super::{IMAGE, PART, Slot};
use crate::error::{Code, Context, Error, Kind, Result};
use crate::os::child::{Child, Environment};
use crate::os::disk;
use crate::os::lock::Transient;
use crate::os::scratch::Scratch;
use crate::protocol::paths::{Absolute, Name};
use crate::protocol::{Call, Done};
use crate::volume::hex_hash;
use crate::volume::image::Image;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExpectArgs {
    slot: Slot,
}

#[derive(Serialize)]
pub struct Expected {
    path: PathBuf,
    bytes: u64,
    whole: bool,
}

pub fn expect(args: ExpectArgs, call: &Call) -> Result<Expected> {
    let claim = args.slot.claim(call)?;
    let whole = size(&claim.image())?.is_some();
    Ok(Expected {
        path: claim.part(),
        bytes: bytes_in(claim.directory())?,
        whole,
    })
}

fn bytes_in(directory: &Path) -> Result<u64> {
    Ok(size(&directory.join(PART))?
        .or(size(&directory.join(IMAGE))?)
        .unwrap_or(0))
}

fn size(path: &Path) -> Result<Option<u64>> {
    Ok(disk::if_found(path.metadata())
        .at("examine", path)?
        .map(|found| found.len()))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AcceptArgs {
    slot: Slot,
    image_size: u64,
    /// None for a test volume, which is no image.
    #[serde(default, deserialize_with = "hex_hash::optional")]
    manifest_hash: Option<Hash>,
}

pub fn accept(args: AcceptArgs, call: &Call) -> Result<Done> {
    let claim = args.slot.claim(call)?;
    // With no part, an earlier call may have accepted the image already.
    let fresh = size(&claim.part())?.is_some();
    let path = if fresh { claim.part() } else { claim.image() };
    let flaw = match size(&path)? {
        None => format!(
            "nothing has arrived at {}; transfer it again",
            claim.part().display()
        ),
        Some(size) if size != args.image_size => format!(
            "{} has {size} bytes and not {}; transfer it again",
            path.display(),
            args.image_size
        ),
        Some(_) => match args
            .manifest_hash
            .map(|hash| Image::open(&path, &hash))
            .transpose()
        {
            Ok(_) if fresh => return claim.finish().map(|()| Done {}),
            Ok(_) => return disk::sync(claim.directory()).map(|()| Done {}),
            Err(error) if error.kind == Kind::Damaged => error.message,
            Err(error) => return Err(error),
        },
    };
    disk::remove_file(&path)?;
    Err(Error::temporary(Code::SpoolDamaged, flaw))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunArgs {
    argv: Vec<String>,
    #[serde(default)]
    env: Environment,
    spool: Absolute,
    #[serde(default)]
    files: BTreeMap<Name, String>,
    lock: Option<Name>,
}

#[derive(Serialize)]
pub struct Ran {
    /// The exit status, or minus the signal that ended the program.
    status: i32,
    output: String,
}

pub fn run(args: RunArgs, call: &Call) -> Result<Ran> {
    super::make(&args.spool)?;
    let lock = args
        .lock
        .map(|name| args.spool.join(format!(".lock-{name}")));
    let _lock = lock.map(|path| Transient::wait(&path, call)).transpose()?;

    let scratch = Scratch::new(&args.spool, call)?;
    for (name, text) in &args.files {
        let path = scratch.path().join(name);
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes()))
            .at("write", &path)?;
    }
    let directory = scratch.path().to_string_lossy();
    let mut argv = args
        .argv
        .iter()
        .map(|word| word.replace("{files}", &directory));
    let program = argv
        .next()
        .ok_or(Error::bad_request("bad arguments for run: argv is empty"))?;
    let mut command = Child::command(&program, &args.env)?;
    command.args(argv);

    let mut child = Child::spawn(command)?;
    loop {
        call.check()?;
        if let (_, Some(status)) = child.watch(Duration::from_millis(50))? {
            let status = status
                .code()
                .or(status.signal().map(|signal| -signal))
                .unwrap_or(-1);
            return Ok(Ran {
                status,
                output: child.tail(),
            });
        }
    }
}
