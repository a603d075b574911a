//! Seeded fuzzing of all that parses what a peer sends. `PROPTEST_CASES` makes it run longer.

use std::io::Write;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use rustls::Connection;

use super::*;
use crate::engine::frame::{Hello, MAX_ENTRIES, Report, Want};
use crate::engine::net::{Fingerprint, Identity};

/// A frame, with its payload if it is a chunk.
type Message = (Frame, Vec<u8>);

fn output(from: &mut Connection) -> Vec<u8> {
    let mut bytes = Vec::new();
    while from.wants_write() {
        from.write_tls(&mut bytes).unwrap();
    }
    bytes
}

fn handshake(
    dialler: &Identity,
    listener: &Identity,
    pinned: Fingerprint,
) -> io::Result<[Connection; 2]> {
    let (mut client, mut server) = (
        dialler.dial([127, 0, 0, 1].into(), pinned)?,
        listener.accept()?,
    );
    while server.is_handshaking() {
        give(&mut server, &output(&mut client))?;
        give(&mut client, &output(&mut server))?;
    }
    client.set_buffer_limit(None);
    Ok([client, server])
}

/// The bytes on the wire for these pieces, of which only the secret ones are in TLS, and the end
/// that can read them.
fn wire<'a>(pieces: impl IntoIterator<Item = (&'a [u8], bool)>) -> (Vec<u8>, Connection) {
    let [a, b] = [(); 2].map(|()| Identity::generate().unwrap());
    let ([mut client, server], mut stream) =
        (handshake(&a, &b, b.fingerprint).unwrap(), Vec::new());
    for (bytes, secret) in pieces {
        if secret {
            client.writer().write_all(bytes).unwrap();
            stream.extend(output(&mut client));
        } else {
            stream.extend(bytes);
        }
    }
    (stream, server)
}

fn control_frame() -> impl Strategy<Value = Frame> {
    let hello = |(link, flag, paths, connection): (String, bool, usize, u64)| Hello {
        link,
        dialler_sends: flag,
        encrypt: !flag,
        paths,
        path: paths / 2,
        connection,
        dialling: Duration::from_nanos(connection),
    };
    let want = |(key, ticket, missing)| Want {
        key,
        ticket,
        missing,
    };
    let report = |counts| Report {
        counts,
        ..Report::default()
    };
    let ranges = vec(any::<(u32, u32)>().prop_map(|(a, b)| a..b), 0..=MAX_ENTRIES);
    prop_oneof![
        any::<(String, bool, usize, u64)>()
            .prop_map(hello)
            .prop_map(Frame::Hello),
        any::<([u8; 32], Option<u64>)>().prop_map(|(key, ticket)| Frame::Offer {
            key,
            ticket,
            waits: false
        }),
        any::<u64>().prop_map(|ticket| Frame::Done { ticket }),
        (any::<[u8; 32]>(), any::<u64>(), ranges)
            .prop_map(want)
            .prop_map(Frame::Want),
        vec(any::<(u64, u64)>(), 0..=MAX_ENTRIES)
            .prop_map(report)
            .prop_map(Frame::Report),
    ]
}

fn chunk(len: usize, seed: u32) -> Message {
    let mut payload = vec![0; len];
    blake3::Hasher::new()
        .update(&seed.to_le_bytes())
        .finalize_xof()
        .fill(&mut payload);
    let header = Header {
        ticket: 1,
        index: seed,
        len: len as u32,
        last: false,
        digest: [0; 32],
    };
    (Frame::Chunk(header), payload)
}

fn messages() -> impl Strategy<Value = Vec<Message>> {
    let len = prop_oneof![Just(CHUNK), 1..=CHUNK, 0..300usize];
    let message = prop_oneof![
        control_frame().prop_map(|frame| (frame, Vec::new())),
        (len, any::<u32>()).prop_map(|(len, seed)| chunk(len, seed)),
    ];
    vec(message, 1..6)
}

/// The sizes of the socket's reads, which repeat.
fn reads() -> impl Strategy<Value = Vec<usize>> {
    vec(
        prop_oneof![1..40usize, 1..40_000usize, Just(usize::MAX)],
        1..8,
    )
    .prop_map(|sizes| [sizes, vec![9000]].concat())
}

fn encode(messages: &[Message], encrypt: bool) -> (Vec<u8>, Connection) {
    let frames = Vec::from_iter(messages.iter().map(|(frame, _)| frame.encode()));
    let pieces = frames.iter().zip(messages);
    wire(pieces.flat_map(|(frame, (_, payload))| [(&frame[..], true), (payload, encrypt)]))
}

/// What came out, and whether the stream was then refused.
fn decode(
    (stream, mut tls): (Vec<u8>, Connection),
    encrypt: bool,
    reads: &[usize],
) -> (Vec<Message>, bool) {
    let (mut decoder, mut out, mut refused) = (Decoder::new(encrypt), Vec::new(), false);
    let (mut stream, mut reads) = (&stream[..], reads.iter().cycle());
    while !stream.is_empty() && !refused {
        let bytes = front(&mut stream, *reads.next().unwrap());
        refused = decoder.feed(&mut tls, bytes, &mut out).is_err();
    }
    let message = |received| match received {
        Received::Frame(frame) => (frame, Vec::new()),
        Received::Chunk(header, buffer) => {
            (Frame::Chunk(header), buffer[..header.len as usize].into())
        }
    };
    (out.into_iter().map(message).collect(), refused)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn frames_survive_any_cutting_of_the_stream(sent in messages(), encrypt: bool, reads in reads()) {
        prop_assert!(decode(encode(&sent, encrypt), encrypt, &reads) == (sent, false));
    }

    #[test]
    fn nothing_after_a_flipped_bit_comes_out(sent in messages(), at: Index, bit in 0..8, reads in reads()) {
        let (mut stream, tls) = encode(&sent, true);
        let at = at.index(stream.len());
        stream[at] ^= 1u8 << bit;
        // TLS 1.3 ignores the version in a record's header.
        let is_version = at >= 2 && stream[at - 2..at] == [23, 3];
        let (received, _) = decode((stream, tls), true, &reads);
        prop_assert!((is_version || received.len() < sent.len()) && sent.starts_with(&received));
    }

    #[test]
    fn garbage_gives_nothing(mut stream in vec(any::<u8>(), 2..2000), like_tls: bool, encrypt: bool) {
        if like_tls {
            stream[..2].copy_from_slice(&[23, 3]);
        }
        prop_assert!(decode(wire([(&stream[..], false)]), encrypt, &[100]).0.is_empty());
    }

    /// A peer that has the key, and so gets past the records to the frames.
    #[test]
    fn mangled_frames_are_refused_or_well_formed(
        sent in messages(),
        changes in vec((any::<Index>(), any::<Index>(), any::<u8>()), 1..4),
        record_len in 200..=MAX_FRAME,
        encrypt: bool,
        reads in reads(),
    ) {
        let mut frames: Vec<_> = sent.iter().map(|(frame, _)| frame.encode()).collect();
        for (frame, at, byte) in changes {
            let frame = frame.get_mut(&mut frames);
            let at = at.index(frame.len().min(48));
            frame[at] = byte;
        }
        let pieces = frames.iter().zip(&sent).flat_map(|(frame, (_, payload))| {
            [&frame[..]].into_iter().chain(payload.chunks(record_len))
        });
        for (frame, payload) in decode(wire(pieces.map(|piece| (piece, true))), encrypt, &reads).0 {
            prop_assert!(payload.len() <= CHUNK);
            prop_assert_eq!(Frame::decode(&frame.encode()).unwrap(), frame);
        }
    }
}

#[test]
fn the_dialler_refuses_another_key_and_the_listener_learns_the_diallers() {
    let [a, b] = [(); 2].map(|()| Identity::generate().unwrap());
    let [_, server] = handshake(&a, &b, b.fingerprint).unwrap();
    assert_eq!(Fingerprint::of_peer(&server), Some(a.fingerprint));
    let refusal = handshake(&a, &b, a.fingerprint).unwrap_err();
    assert!(refusal.to_string().contains("another key"));
}

#[test]
fn the_longest_lists_fit_in_one_record() {
    let report = Frame::Report(Report {
        counts: vec![(u64::MAX, u64::MAX); MAX_ENTRIES],
        ..Report::default()
    });
    assert!(report.encode().len() <= MAX_FRAME);
}

#[test]
fn a_chunk_of_an_impossible_length_is_refused() {
    for len in [CHUNK + 1, 2 * CHUNK] {
        assert_eq!(
            decode(encode(&[chunk(len, 0)], true), true, &[100]),
            (vec![], true)
        );
    }
}
