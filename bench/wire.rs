//! Carries packets between two TUN devices as a long link would. link.py builds and starts it.
//!
//!     wire FD FD ONE_WAY_SECONDS BITS_PER_SECOND QUEUE_SECONDS LOSS
//!
//! The devices hand over unsegmented TCP packets of up to 64 kB, which is what makes 10 Gbps
//! affordable. Such a packet is lost whole if any of its segments is, so loss is somewhat harsher
//! than on a real link. The program ends when its stdin closes.

use std::collections::VecDeque;
use std::ffi::{c_int, c_long, c_short, c_ulong, c_void};
use std::fs::File;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::time::{Duration, Instant};

/// `struct virtio_net_hdr`, which comes before each packet.
const PREAMBLE: usize = 10;
const LARGEST: usize = PREAMBLE + (64 << 10);
/// Packets are moved in rounds, at most this often, because waking up costs more than a packet.
const ROUND: Duration = Duration::from_micros(250);
const PACKETS_PER_ROUND: usize = 48;

struct Shape {
    one_way: Duration,
    bytes_per_second: f64,
    queue: Duration,
    loss: f64,
}

struct Direction<'a> {
    from: &'a File,
    to: &'a File,
    shape: &'a Shape,
    /// Holds the packets under way, in order, starting over at the front when it reaches the end.
    memory: Vec<u8>,
    under_way: VecDeque<(Instant, Range<usize>)>,
    /// When the bottleneck will have sent all that it has queued.
    idle_at: Instant,
    random: u64,
}

impl<'a> Direction<'a> {
    fn new(from: &'a File, to: &'a File, shape: &'a Shape, seed: u64) -> Self {
        let held = (shape.one_way + shape.queue).as_secs_f64() + 0.05;
        Self {
            from,
            to,
            shape,
            // Not zeros, so that the pages are faulted in now and not during a measurement.
            memory: vec![0xff; (held * shape.bytes_per_second) as usize + 64 * LARGEST],
            under_way: VecDeque::new(),
            idle_at: Instant::now(),
            random: seed,
        }
    }

    /// Where the largest packet would fit.
    fn space(&self) -> Option<usize> {
        let (Some((_, oldest)), Some((_, newest))) = (self.under_way.front(), self.under_way.back())
        else {
            return Some(0);
        };
        let next = newest.end.next_multiple_of(64);
        let wrapped = newest.start < oldest.start;
        if !wrapped && next + LARGEST <= self.memory.len() {
            return Some(next);
        }
        Some(if wrapped { next } else { 0 }).filter(|start| start + LARGEST <= oldest.start)
    }

    /// Tells whether there is more to take.
    fn take_in(&mut self) -> bool {
        for _ in 0..PACKETS_PER_ROUND {
            let Some(start) = self.space() else {
                return false;
            };
            let Ok(len) = self.from.read(&mut self.memory[start..][..LARGEST]) else {
                return false;
            };
            let segment = u16::from_le_bytes([self.memory[start + 4], self.memory[start + 5]]);
            let segments = len.checked_div(segment.into()).unwrap_or(1).max(1);
            let now = Instant::now();
            let overflows = self.idle_at > now + self.shape.queue;
            if !overflows && self.chance() >= self.shape.loss * segments as f64 {
                let sending = (len - PREAMBLE) as f64 / self.shape.bytes_per_second;
                self.idle_at = self.idle_at.max(now) + Duration::from_secs_f64(sending);
                self.under_way.push_back((self.idle_at + self.shape.one_way, start..start + len));
            }
        }
        true
    }

    /// Tells when the next packet arrives.
    fn hand_over(&mut self) -> Option<Instant> {
        let now = Instant::now();
        for _ in 0..PACKETS_PER_ROUND {
            let (arrival, place) = self.under_way.front()?.clone();
            if arrival > now {
                return Some(arrival);
            }
            // A device that is down refuses it, which is an outage.
            let _ = self.to.write(&self.memory[place]);
            self.under_way.pop_front();
        }
        Some(now)
    }

    /// Uniform in [0, 1), from a seeded linear congruential generator.
    fn chance(&mut self) -> f64 {
        self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(1);
        (self.random >> 11) as f64 / (1u64 << 53) as f64
    }
}

fn wait_for_input(files: [&File; 2], most: Duration) {
    #[repr(C)]
    struct PollFd(c_int, c_short, c_short);
    extern "C" {
        fn ppoll(fds: *mut PollFd, n: c_ulong, timeout: &[c_long; 2], mask: *const c_void) -> c_int;
    }
    const POLLIN: c_short = 1;
    let mut fds = files.map(|file| PollFd(file.as_raw_fd(), POLLIN, 0));
    let timeout = [most.as_secs() as c_long, most.subsec_nanos().into()];
    // SAFETY: `fds` has two entries, and both arguments outlive the call.
    unsafe { ppoll(fds.as_mut_ptr(), 2, &timeout, std::ptr::null()) };
}

fn main() {
    let args: Vec<f64> = std::env::args().skip(1).filter_map(|arg| arg.parse().ok()).collect();
    let [near, far, one_way, bps, queue, loss] = args[..] else {
        panic!("usage: wire FD FD ONE_WAY_SECONDS BITS_PER_SECOND QUEUE_SECONDS LOSS");
    };
    // SAFETY: the caller has passed these two descriptors to this process alone.
    let [near, far] = [near, far].map(|fd| unsafe { File::from_raw_fd(fd as c_int) });
    let shape = Shape {
        one_way: Duration::from_secs_f64(one_way),
        bytes_per_second: bps / 8.0,
        queue: Duration::from_secs_f64(queue),
        loss,
    };
    let mut directions = [
        Direction::new(&near, &far, &shape, 1),
        Direction::new(&far, &near, &shape, 2),
    ];
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(0);
    });
    println!("ready");
    loop {
        let (mut more, mut next) = (false, Instant::now() + Duration::from_secs(1));
        for direction in &mut directions {
            more |= direction.take_in();
            next = direction.hand_over().map_or(next, |arrival| arrival.min(next));
        }
        if !more && next > Instant::now() {
            std::thread::sleep(ROUND);
            wait_for_input([&near, &far], next.saturating_duration_since(Instant::now()));
        }
    }
}
