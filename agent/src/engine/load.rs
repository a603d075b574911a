//! Whether the processor is what holds the engine back.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

const EVERY: Duration = Duration::from_millis(250);
const BUSY_WORKERS: f64 = 0.85;
const BUSY_MACHINE: f64 = 0.93;

static CPU_BOUND: AtomicBool = AtomicBool::new(false);

pub fn cpu_bound() -> bool {
    CPU_BOUND.load(Ordering::Relaxed)
}

pub async fn watch() {
    let began = Instant::now();
    let mut before = [workers(began), machine().unwrap_or_default()];
    loop {
        tokio::time::sleep(EVERY).await;
        let now = [workers(began), machine().unwrap_or_default()];
        let share = |i: usize| (now[i].busy - before[i].busy) / (now[i].all - before[i].all);
        let bound = share(0) > BUSY_WORKERS || share(1) > BUSY_MACHINE;
        CPU_BOUND.store(bound, Ordering::Relaxed);
        before = now;
    }
}

#[derive(Clone, Copy, Default)]
struct Time {
    busy: f64,
    all: f64,
}

fn workers(began: Instant) -> Time {
    let metrics = Handle::current().metrics();
    let count = metrics.num_workers();
    let busy = (0..count).map(|worker| metrics.worker_total_busy_duration(worker));
    Time {
        busy: busy.sum::<Duration>().as_secs_f64(),
        all: began.elapsed().as_secs_f64() * count as f64,
    }
}

fn machine() -> Option<Time> {
    let stat = std::fs::read_to_string("/proc/stat").ok()?;
    let fields = stat.lines().next()?.split_whitespace().skip(1).take(8);
    let ticks: Vec<f64> = fields.filter_map(|field| field.parse().ok()).collect();
    let all = ticks.iter().sum();
    let idle_and_iowait: f64 = ticks.get(3..5)?.iter().sum();
    Some(Time {
        busy: all - idle_and_iowait,
        all,
    })
}
