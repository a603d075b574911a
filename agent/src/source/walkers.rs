//! Threads that take over parts of a walk, since a network file system answers each call slowly.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use parking_lot::{Condvar, Mutex};

use crate::error::{Error, Result};

const HELPERS: usize = 15;

pub struct Walkers<J> {
    state: Mutex<State<J>>,
    changed: Condvar,
}

struct State<J> {
    waiting: Vec<J>,
    /// Jobs that were taken on and aren't done, and the first walk while it lasts.
    open: usize,
    helpers: usize,
    error: Option<Error>,
}

impl<J: Send> Walkers<J> {
    /// Runs `first` here, and `work` on every job that is offered. Any error fails the whole.
    pub fn run<R>(
        first: impl FnOnce(&Self) -> Result<R>,
        work: impl Fn(&Self, J) -> Result<()> + Sync,
    ) -> Result<R> {
        let walkers = Self {
            state: Mutex::new(State {
                waiting: Vec::new(),
                open: 1,
                helpers: 0,
                error: None,
            }),
            changed: Condvar::new(),
        };
        let result = thread::scope(|scope| {
            let help = || {
                while let Some(job) = walkers.next() {
                    if let Err(error) = walkers.finishing(|| work(&walkers, job)) {
                        walkers.state.lock().error.get_or_insert(error);
                    }
                }
            };
            // At the account's limit of threads, fewer do the work.
            let started = (0..HELPERS)
                .map_while(|_| thread::Builder::new().spawn_scoped(scope, help).ok())
                .count();
            walkers.state.lock().helpers = started;
            walkers.finishing(|| first(&walkers))
        });
        let failed = walkers.state.lock().error.take();
        failed.map_or(result, Err)
    }

    /// Gives the job back unless a thread is free, so no queue of open directories builds up.
    pub fn offer(&self, job: J) -> Option<J> {
        let mut state = self.state.lock();
        if state.open > state.helpers {
            return Some(job);
        }
        state.open += 1;
        state.waiting.push(job);
        self.changed.notify_one();
        None
    }

    fn next(&self) -> Option<J> {
        let idle = |state: &mut State<J>| state.waiting.is_empty() && state.open > 0;
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, idle);
        state.waiting.pop()
    }

    /// A job counts as done also if it panics, or the others would wait for ever.
    fn finishing<R>(&self, job: impl FnOnce() -> R) -> R {
        let outcome = catch_unwind(AssertUnwindSafe(job));
        let mut state = self.state.lock();
        state.open -= 1;
        if state.open == 0 {
            self.changed.notify_all();
        }
        drop(state);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    fn tree(walkers: &Walkers<u32>, depth: u32, leaves: &AtomicUsize) -> Result<()> {
        if depth == 0 {
            leaves.fetch_add(1, Ordering::Relaxed);
            return Ok(());
        }
        let mut kept = (0..3).filter_map(|_| walkers.offer(depth - 1));
        kept.try_for_each(|depth| tree(walkers, depth, leaves))
    }

    #[test]
    fn every_job_is_done_once() {
        let leaves = AtomicUsize::new(0);
        let work = |walkers: &Walkers<u32>, depth| tree(walkers, depth, &leaves);
        Walkers::run(|walkers| work(walkers, 8), work).unwrap();
        assert_eq!(leaves.into_inner(), 3usize.pow(8));
    }

    #[test]
    fn jobs_run_beside_each_other_and_one_error_fails_all() {
        let together = Barrier::new(5);
        let outcome = Walkers::run(
            |walkers| Ok((0..5).filter_map(|job| walkers.offer(job)).count()),
            |_, job| {
                together.wait();
                match job {
                    3 => Err(Error::permanent(crate::error::Code::Bug, "three")),
                    _ => Ok(()),
                }
            },
        );
        assert_eq!(outcome.unwrap_err().message, "three");
    }
}
