//! The engine process: it answers agents with a thread for each call, moves data on a tokio
//! runtime, and leaves when it has been idle.

mod caller;
pub mod control;
mod singleton;

use std::io::{BufRead, BufReader};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};

use self::control::{Reply, Request};
use super::args::{Open, Seconds};
use super::net::{self, Identity, Listeners};
use super::session::Sessions;
use super::{load, receive, send};
use crate::error::{Context, Result};

pub use self::caller::Caller;

const WATCH_EVERY: Duration = Duration::from_millis(100);
/// Lets a transfer's last frames out before `engine_stop` ends the process.
const FLUSH_BEFORE_EXIT: Duration = Duration::from_millis(20);
/// From `engine_open` to the transfer that follows it, during which the engine won't give way.
const BETWEEN_CALLS: Duration = Duration::from_secs(3);
/// How long `engine_warm` keeps a link dialling.
const WARM_FOR: Duration = Duration::from_secs(5);
const MAX_WORKERS: usize = 32;

struct Engine {
    identity: Arc<Identity>,
    sessions: Arc<Sessions>,
    listeners: Mutex<Listeners>,
    work: Mutex<Work>,
}

struct Work {
    calls: usize,
    last: Instant,
    idle: Duration,
}

/// Becomes the engine of `spool`. Stdin is the listening control socket, and stdout the singleton.
pub fn run(spool: &Path) -> Result<()> {
    let starting = || "start the engine";
    net::socket::detach().context(starting)?;
    crate::protocol::raise_file_limit();
    // Half a broken engine would hang its calls. Dead, it fails them and is started afresh.
    std::panic::set_hook(Box::new(|_| std::process::abort()));
    let stdin = std::io::stdin().as_fd().try_clone_to_owned();
    let control = UnixListener::from(stdin.context(starting)?);
    control.local_addr().context(starting)?;
    let stdout = std::io::stdout().as_fd().try_clone_to_owned();
    let singleton = UnixListener::from(stdout.context(starting)?);

    // The other cores are for the kernel's half of the work and for the disk's threads.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads((cores / 2).clamp(1, MAX_WORKERS))
        .enable_all()
        .on_thread_park(net::nap)
        .build()
        .context(starting)?;
    let _entered = runtime.enter();
    runtime.spawn(load::watch());

    let identity = Arc::new(Identity::generate()?);
    let sessions = Arc::new(Sessions::new(identity.clone()));
    let engine = Engine {
        listeners: Listeners::new(identity.clone(), sessions.clone()).into(),
        identity,
        sessions,
        work: Mutex::new(Work {
            calls: 0,
            last: Instant::now(),
            idle: Seconds::idle().duration(),
        }),
    };
    thread::scope(|scope| {
        scope.spawn(|| engine.leave_when_idle(spool));
        scope.spawn(|| singleton::answer(&singleton, || engine.give_way()));
        loop {
            let Ok((stream, _)) = control.accept() else {
                thread::sleep(WATCH_EVERY);
                continue;
            };
            let (engine, runtime) = (&engine, &runtime);
            // If no thread can be had the stream is dropped, and the agent reports that.
            let _ = thread::Builder::new().spawn_scoped(scope, move || {
                let _entered = runtime.enter();
                if control::is_ours(&stream) {
                    engine.serve(&stream);
                }
            });
        }
    })
}

impl Engine {
    fn leave_when_idle(&self, spool: &Path) {
        loop {
            thread::sleep(WATCH_EVERY);
            let spool_is_gone = spool.try_exists().is_ok_and(|exists| !exists);
            let work = self.work.lock();
            if spool_is_gone || (work.calls == 0 && work.last.elapsed() >= work.idle) {
                std::process::exit(0);
            }
            self.sessions.close_idle(work.idle);
        }
    }

    fn give_way(&self) {
        let work = self.work.lock();
        if work.calls == 0 && work.last.elapsed() >= BETWEEN_CALLS {
            std::process::exit(0);
        }
    }

    fn serve(&self, stream: &UnixStream) {
        let mut line = String::new();
        let _ = BufReader::new(stream).read_line(&mut line);
        let Ok(request) = serde_json::from_str(&line) else {
            return;
        };
        self.work.lock().calls += 1;
        let outcome = self.answer(request, stream);
        {
            let mut work = self.work.lock();
            work.calls -= 1;
            work.last = Instant::now();
        }
        let _ = control::write_line(stream, &Reply::Outcome(outcome));
        let _ = stream.shutdown(Shutdown::Both);
    }

    fn answer(&self, request: Request, stream: &UnixStream) -> Result<Value> {
        match request {
            Request::Open(args) => self.open(&args),
            Request::Warm(args) => {
                let membership = self.sessions.enter(&args.link, args.sends);
                self.sessions.admit_waiting();
                tokio::spawn(async move {
                    tokio::time::sleep(WARM_FOR).await;
                    drop(membership);
                });
                Ok(json!({}))
            }
            Request::Send(args) => send::call(&self.sessions, &args, &mut Caller::new(stream)?),
            Request::Receive(args) => {
                receive::call(&self.sessions, &args, &mut Caller::new(stream)?)
            }
            Request::SetRate(args) => {
                self.sessions
                    .set_rate(&args.link, args.rate_bps, args.rate_serial);
                Ok(json!({}))
            }
            Request::Stop => {
                let work = self.work.lock();
                if work.calls == 1 {
                    thread::sleep(FLUSH_BEFORE_EXIT);
                    let reply = Reply::Outcome(Ok(json!({"stopped": true})));
                    let _ = control::write_line(stream, &reply);
                    std::process::exit(0);
                }
                Ok(json!({"stopped": false}))
            }
        }
    }

    fn open(&self, args: &Open) -> Result<Value> {
        self.work.lock().idle = args.idle_s.duration();
        let listen = args.listen.as_ref();
        let port = listen.map(|listen| self.listeners.lock().open(listen));
        Ok(json!({
            "fingerprint": self.identity.fingerprint,
            "port": port.transpose()?,
            "wire": net::wire_name(),
            "pid": std::process::id(),
        }))
    }
}
