//! `stage`: has s5cmd download objects into the spool, and judges by what reaches the disk.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::s5cmd::{self, Failure};
use super::s5cmd_login::Login;
use super::staged::{Piece, make_staged};
use crate::error::{Code, Context, Error, Kind, Result};
use crate::os::child::{Child, Environment};
use crate::os::{disk, parallel};
use crate::protocol::{Call, Failed};
use crate::s3::login::Renewable;
use crate::spool::read_rate::{ReadRate, Throttle};
use crate::spool::{Claim, Slot};
use crate::volume::key::Key;
use crate::volume::manifest::check_count;

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// s5cmd waits for ever on a connection that has gone quiet.
const STALL: Duration = Duration::from_secs(60);
/// This many temporary errors with no download finished between them are an outage.
const OUTAGE: usize = 8;
/// The same for bad answers. It is higher, so that a few broken objects don't stop the rest.
const BOTCHED_OUTAGE: usize = 2 * WORKERS;
/// When every one of at least this many objects is denied, the credentials are at fault.
const ALL_DENIED: usize = 16;
/// Downloads at once, unless the caller's flags say. s5cmd's own 256 thrash beside a near server.
const WORKERS: usize = 32;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    slot: Slot,
    s5cmd: String,
    #[serde(default)]
    flags: Vec<String>,
    #[serde(default)]
    env: Environment,
    bucket: String,
    objects: Vec<Object>,
    read_rate: Option<ReadRate>,
    /// In PEM.
    #[serde(default)]
    certificates: String,
    /// Credentials that expire. Others are in `env`.
    credentials: Option<Renewable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Object {
    id: u64,
    key: Key,
    size: u64,
    /// What is staged of it doesn't count.
    #[serde(default)]
    afresh: bool,
    piece: Option<Piece>,
}

#[derive(Default, Serialize)]
pub struct Staged {
    failed: Vec<Failed>,
    /// S3 answered badly, and may do better another time.
    botched: Vec<Failed>,
    /// s5cmd can't ask for these keys, so the caller must bring their pieces.
    unaskable: Vec<u64>,
}

pub fn stage(args: Args, call: &Call) -> Result<Staged> {
    check_count(args.objects.len())?;
    let claim = args.slot.claim(call)?;
    make_staged(&claim)?;
    let mut staging = Staging {
        args: &args,
        call,
        downloads: claim.staged().join("downloads"),
        claim,
        login: Login::new(&args.env, &args.certificates, args.credentials.as_ref())?,
        wanted: HashMap::new(),
        staged: Staged::default(),
        denied: 0,
        done: 0,
        total: args
            .objects
            .iter()
            .fold(0, |sum, object| sum.saturating_add(object.size)),
        errors_in_a_row: 0,
        botched_in_a_row: 0,
    };
    let throttle = Throttle::open(args.read_rate.as_ref())?;
    staging.find_wanted(&throttle)?;
    let outcome = staging.fetch(&throttle);
    // Also after an error: what has arrived is kept, and s5cmd's temporary files go.
    let tidied = staging
        .collect()
        .and_then(|_| disk::remove_tree(&staging.downloads));
    outcome.and(tidied)?;

    let with_data = args.objects.iter().filter(|object| object.size > 0).count();
    if staging.denied >= ALL_DENIED.max(with_data) {
        return Err(Error::permanent(
            Code::S3Denied,
            format!(
                "access to all {with_data} objects in {} was denied; let the source's credentials \
             read them",
                args.bucket
            ),
        ));
    }
    staging.staged.failed.sort_by_key(|failed| failed.id);
    Ok(staging.staged)
}

struct Staging<'a> {
    args: &'a Args,
    call: &'a Call,
    claim: Claim,
    login: Login,
    /// s5cmd's working directory. Whole files of the right size move up from it.
    downloads: PathBuf,
    /// The sizes of the objects that are neither staged nor failed.
    wanted: HashMap<u64, u64>,
    staged: Staged,
    denied: usize,
    done: u64,
    total: u64,
    errors_in_a_row: usize,
    botched_in_a_row: usize,
}

impl Staging<'_> {
    fn path(&self, id: u64) -> PathBuf {
        self.claim.staged().join(id.to_string())
    }

    /// Finds what is still wanted, after whatever an earlier call achieved.
    fn find_wanted(&mut self, throttle: &Throttle) -> Result<()> {
        for object in &self.args.objects {
            self.call.check()?;
            let (id, size, path) = (object.id, object.size, self.path(object.id));
            if let Some(piece) = &object.piece {
                piece.add(&path, size, throttle, &|| self.claim.check())?;
                continue;
            }
            match disk::if_found(path.metadata()).at("examine", &path)? {
                Some(found) if found.len() == size && !object.afresh => {
                    self.done += size;
                    continue;
                }
                // The engine may be sending it, so it stays until the new download replaces it.
                Some(found) if found.len() == size => {}
                Some(_) => disk::remove_file(&path)?,
                None => {}
            }
            if size == 0 {
                File::create(&path).at("make", &path)?;
            } else if s5cmd::can_fetch(&object.key) {
                self.wanted.insert(id, size);
            } else {
                self.staged.unaskable.push(id);
            }
        }
        disk::make_private(&self.downloads)?;
        self.collect()?;
        disk::remove_tree(&self.downloads)?;
        disk::make_private(&self.downloads)
    }

    fn fetch(&mut self, throttle: &Throttle) -> Result<()> {
        let (mut listed, mut alone) = (Vec::new(), Vec::new());
        for object in self
            .args
            .objects
            .iter()
            .filter(|o| self.wanted.contains_key(&o.id))
        {
            let words = s5cmd::copy(&self.args.bucket, &object.key, object.id);
            match s5cmd::line(&words) {
                Some(line) => listed.push((object, line)),
                None => alone.push((object, words)),
            }
        }
        if !listed.is_empty() {
            self.run(&listed, throttle)?;
        }
        alone.into_iter().try_for_each(|(object, words)| {
            throttle.take(object.size, &|| self.claim.check())?;
            self.invoke(words, Stdio::null(), &[object.id], &1.into())
        })
    }

    /// s5cmd has no limit of its own, so it gets each line when the object has been paid for.
    fn run(&mut self, listed: &[(&Object, String)], throttle: &Throttle) -> Result<()> {
        let (input, mut pipe) = std::io::pipe().context(|| "make a pipe")?;
        let ids: Vec<_> = listed.iter().map(|(object, _)| object.id).collect();
        let (given, feeding) = (&AtomicUsize::new(0), &Call::detached());
        std::thread::scope(|scope| {
            let feeder = parallel::spawn(scope, move || {
                for (object, line) in listed {
                    throttle.take(object.size, &|| feeding.check())?;
                    given.fetch_add(1, Ordering::Relaxed);
                    if pipe.write_all(line.as_bytes()).is_err() {
                        break;
                    }
                }
                Ok::<_, Error>(())
            })?;
            let outcome = self.invoke(vec!["run".into()], input.into(), &ids, given);
            feeding.cancel();
            match feeder.join() {
                Ok(Err(error)) if error.kind != Kind::Cancelled => Err(error),
                _ => outcome,
            }
        })
    }

    /// Runs s5cmd once. It succeeds if each of `ids` is then staged, or has failed on its own.
    /// `given` counts those that s5cmd has been asked for so far.
    fn invoke(
        &mut self,
        words: Vec<Vec<u8>>,
        input: Stdio,
        ids: &[u64],
        given: &AtomicUsize,
    ) -> Result<()> {
        self.login.refresh(&|| self.claim.check())?;
        let mut command = Child::command(&self.args.s5cmd, &self.login.env)?;
        // Of two equal flags, s5cmd takes the later.
        command.args(s5cmd::FLAGS);
        command.args(["--numworkers", &WORKERS.to_string()]);
        command.args(&self.args.flags);
        command.args(words.into_iter().map(OsString::from_vec));
        command.current_dir(&self.downloads).stdin(input);
        let mut child = Child::spawn(command)?;

        let (mut trouble, mut moved) = (None, (0, Instant::now()));
        let status = loop {
            self.claim.check()?;
            self.login.refresh(&|| self.claim.check())?;
            let (lines, status) = child.watch(LOOK_EVERY)?;
            let bytes = self.collect()?;
            self.call.progress(bytes.min(self.total), self.total);
            for line in &lines {
                if let Some(failure) = s5cmd::failure(line) {
                    trouble = self
                        .handle_failure(failure, s5cmd::botched(line))?
                        .or(trouble);
                }
            }
            if let Some(status) = status {
                break status;
            }
            let asked = &ids[..given.load(Ordering::Relaxed)];
            let idle = !asked.iter().rev().any(|id| self.wanted.contains_key(id));
            if bytes != moved.0 || !lines.is_empty() || idle {
                moved = (bytes, Instant::now());
            } else if moved.1.elapsed() > STALL {
                let message = format!("nothing has come from S3 for {STALL:?}; check the endpoint");
                return Err(trouble.unwrap_or(Error::temporary(Code::S3Unavailable, message)));
            }
        };
        match ids.iter().filter(|id| self.wanted.contains_key(id)).count() {
            0 => Ok(()),
            missing => Err(trouble.unwrap_or_else(|| {
                let output = child.tail();
                Error::temporary(
                    Code::S3Unavailable,
                    format!("s5cmd ended ({status}) without {missing} objects; check its flags and this node's \
                         memory. Its last output: {output}"),
                )
            })),
        }
    }

    /// Fails if s5cmd should be stopped. Returns an error that other objects may outlast.
    fn handle_failure(&mut self, failure: Failure, botched: Option<u64>) -> Result<Option<Error>> {
        match (failure, botched) {
            (Failure::Node(errno), _) => Err(errno).at("download objects into", &self.downloads),
            (Failure::Object(refusal), _) => {
                let Some(id) = refusal.id() else {
                    let error =
                        Error::temporary(Code::S3Unavailable, format!("s5cmd: {}", refusal.reason));
                    return self.handle_failure(Failure::General(error), None);
                };
                if self.wanted.remove(&id).is_some() {
                    self.denied += usize::from(refusal.code == Code::S3Denied);
                    let reason = match refusal.missing {
                        true => format!("it vanished after the scan ({})", refusal.reason),
                        false => refusal.reason,
                    };
                    self.staged
                        .failed
                        .push(Failed::new(id, refusal.code, reason));
                }
                Ok(None)
            }
            (Failure::General(error), Some(id)) if error.kind == Kind::Temporary => {
                self.botched_in_a_row += 1;
                if self.botched_in_a_row >= BOTCHED_OUTAGE {
                    return Err(error);
                }
                if self.wanted.remove(&id).is_some() {
                    self.staged.botched.push(Failed::of(id, error));
                }
                Ok(None)
            }
            (Failure::General(error), _) => {
                self.errors_in_a_row += 1;
                let hopeless = error.kind != Kind::Temporary || self.errors_in_a_row >= OUTAGE;
                if hopeless {
                    Err(error)
                } else {
                    Ok(Some(error))
                }
            }
        }
    }

    /// Takes in the finished downloads. Returns the bytes so far, with the unfinished ones.
    fn collect(&mut self) -> Result<u64> {
        let mut unfinished = 0;
        for entry in fs::read_dir(&self.downloads).at("list", &self.downloads)? {
            let entry = entry.at("list", &self.downloads)?;
            let path = entry.path();
            let Some(found) = disk::if_found(entry.metadata()).at("examine", &path)? else {
                continue;
            };
            let Some(id) = entry.file_name().to_str().and_then(s5cmd::whole_id) else {
                unfinished += found.len();
                continue;
            };
            match self.wanted.remove(&id) {
                Some(size) if size == found.len() => {
                    fs::rename(&path, self.path(id)).at("rename", &path)?;
                    self.done += size;
                    (self.errors_in_a_row, self.botched_in_a_row) = (0, 0);
                    continue;
                }
                Some(size) => {
                    let reason = format!("its size is {}, but was {size} at the scan", found.len());
                    self.staged
                        .failed
                        .push(Failed::new(id, Code::Changed, reason));
                }
                None => {}
            }
            disk::remove_file(&path)?;
        }
        Ok(self.done + unfinished)
    }
}
