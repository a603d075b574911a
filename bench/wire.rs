//! Carries packets between two TUN devices as a long link would. link.py builds and starts it.
//!
//!     wire FD FD ONE_WAY_SECONDS BITS_PER_SECOND QUEUE_SECONDS LOSS
//!
//! The devices hand over unsegmented TCP packets of up to 64 kB, which is what makes 10 Gbps
//! affordable. Such a packet is lost whole if any of its segments is, so loss is somewhat harsher
//! than on a real link. Packets of one connection that arrive together are merged, as a network
//! card's receive offload does. The program ends when its stdin closes.

use std::collections::VecDeque;
use std::ffi::{c_int, c_long, c_short, c_ulong, c_void};
use std::fs::File;
use std::io::{IoSlice, Read, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::time::{Duration, Instant};

/// `struct virtio_net_hdr`, which comes before each packet.
const PREAMBLE: usize = 10;
/// Where the headers of a data packet start, and where they end.
const IP: usize = PREAMBLE;
const TCP: usize = IP + 20;
const HEADERS: usize = TCP + 32;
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
    /// When the device last had nothing. What it has now may have come at any time since, so this
    /// program being late makes no burst, and no loss, of its own.
    caught_up: Instant,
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
            caught_up: Instant::now(),
            random: seed,
        }
    }

    /// Where the largest packet would fit.
    fn space(&self) -> Option<usize> {
        let (Some((_, oldest)), Some((_, newest))) =
            (self.under_way.front(), self.under_way.back())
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
                self.caught_up = Instant::now();
                return false;
            };
            let segments = len
                .checked_div(segment_size(&self.memory[start..]))
                .unwrap_or(1)
                .max(1);
            let now = Instant::now();
            let overflows = self.idle_at > now + self.shape.queue;
            if !overflows && self.chance() >= self.shape.loss * segments as f64 {
                let sending = (len - PREAMBLE) as f64 / self.shape.bytes_per_second;
                self.idle_at = self.idle_at.max(self.caught_up) + Duration::from_secs_f64(sending);
                self.under_way.push_back((
                    self.idle_at.max(now) + self.shape.one_way,
                    start..start + len,
                ));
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
            let first = &self.memory[place];
            let mut merged = Merged::of(first);
            let mut parts = vec![IoSlice::new(first)];
            self.under_way.pop_front();
            while let Some((_, place)) = self.under_way.front().filter(|(at, _)| *at <= now) {
                let next = &self.memory[place.clone()];
                let Some(payload) = merged.as_mut().and_then(|merged| merged.add(next)) else {
                    break;
                };
                parts.push(IoSlice::new(payload));
                self.under_way.pop_front();
            }
            if let Some(merged) = merged.as_mut().filter(|_| parts.len() > 1) {
                parts[0] = IoSlice::new(&first[HEADERS..]);
                parts.insert(0, IoSlice::new(merged.finish()));
            }
            // A device that is down refuses it, which is an outage.
            let _ = self.to.write_vectored(&parts);
        }
        Some(now)
    }

    /// Uniform in [0, 1), from a seeded linear congruential generator.
    fn chance(&mut self) -> f64 {
        self.random = self
            .random
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1);
        (self.random >> 11) as f64 / (1u64 << 53) as f64
    }
}

/// The headers of a TCP packet over IPv4 that is growing by the payloads of those that follow it.
struct Merged {
    headers: [u8; HEADERS],
    payload: usize,
}

impl Merged {
    /// Only for plain data: 20 bytes of IP, 32 of TCP, and no flag but ACK and PSH.
    fn headers(packet: &[u8]) -> Option<&[u8; HEADERS]> {
        let plain = |h: &&[u8; HEADERS]| {
            (h[IP], h[IP + 9], h[TCP + 12], h[TCP + 13] & !0x08) == (0x45, 6, 0x80, 0x10)
        };
        packet
            .first_chunk()
            .filter(plain)
            .filter(|_| packet.len() > HEADERS)
    }

    /// The first packet must be an unsegmented one, which tells the size of a segment.
    fn of(packet: &[u8]) -> Option<Self> {
        Self::headers(packet)
            .filter(|headers| headers[1] != 0)
            .map(|&headers| Self {
                headers,
                payload: packet.len() - HEADERS,
            })
    }

    /// Gives the packet's payload, if it continues this one.
    fn add<'a>(&mut self, packet: &'a [u8]) -> Option<&'a [u8]> {
        let (ours, theirs) = (&self.headers, Self::headers(packet)?);
        let sequence = |h: &[u8]| u32::from_be_bytes([4, 5, 6, 7].map(|i| h[TCP + i]));
        let (addresses_and_ports, ack, options) =
            (IP + 12..TCP + 4, TCP + 8..TCP + 12, TCP + 20..HEADERS);
        let continues = [addresses_and_ports, ack, options]
            .into_iter()
            .all(|field| ours[field.clone()] == theirs[field])
            && sequence(theirs) == sequence(ours).wrapping_add(self.payload as u32)
            && self.payload.checked_rem(segment_size(ours)) == Some(0)
            && self.payload + packet.len() - PREAMBLE <= usize::from(u16::MAX);
        continues.then(|| {
            self.payload += packet.len() - HEADERS;
            &packet[HEADERS..]
        })
    }

    /// Sets IP's length and checksum. The preamble spares the packet TCP's.
    fn finish(&mut self) -> &[u8] {
        let ip = &mut self.headers[IP..TCP];
        ip[2..4].copy_from_slice(&((HEADERS - IP + self.payload) as u16).to_be_bytes());
        ip[10..12].fill(0);
        let sum: u32 = ip
            .chunks(2)
            .map(|w| u32::from(u16::from_be_bytes([w[0], w[1]])))
            .sum();
        ip[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
        &self.headers
    }
}

/// 0 for a packet that is a single segment.
fn segment_size(packet: &[u8]) -> usize {
    u16::from_le_bytes([packet[4], packet[5]]).into()
}

fn wait_for_input(files: [&File; 2], most: Duration) {
    #[repr(C)]
    struct PollFd(c_int, c_short, c_short);
    extern "C" {
        fn ppoll(fds: *mut PollFd, n: c_ulong, timeout: &[c_long; 2], mask: *const c_void)
            -> c_int;
    }
    const POLLIN: c_short = 1;
    let mut fds = files.map(|file| PollFd(file.as_raw_fd(), POLLIN, 0));
    let timeout = [most.as_secs() as c_long, most.subsec_nanos().into()];
    // SAFETY: `fds` has two entries, and both arguments outlive the call.
    unsafe { ppoll(fds.as_mut_ptr(), 2, &timeout, std::ptr::null()) };
}

fn main() {
    let args: Vec<f64> = std::env::args()
        .skip(1)
        .filter_map(|arg| arg.parse().ok())
        .collect();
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
            next = direction
                .hand_over()
                .map_or(next, |arrival| arrival.min(next));
        }
        if !more && next > Instant::now() {
            std::thread::sleep(ROUND);
            let napped = Instant::now();
            wait_for_input([&near, &far], next.saturating_duration_since(napped));
            let waited = napped.elapsed();
            directions
                .iter_mut()
                .for_each(|direction| direction.caught_up += waited);
        }
    }
}
