//! TLS 1.3's record layer (RFC 8446, section 5), with the keys of rustls's handshake.
//!
//! It is the split that kernel TLS makes. rustls's own records are copied four times on their way
//! to a chunk's buffer, and these are decrypted where they lie.

use std::io;

use ring::aead::{AES_128_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rustls::ConnectionTrafficSecrets;

use crate::engine::frame::violation;

pub const HEADER: usize = 5;
pub const MAX_CONTENT: usize = 16 << 10;
/// The content's type and the tag.
const TRAILER: usize = 1 + 16;
const MAX_BODY: usize = MAX_CONTENT + 256;
const APPLICATION_DATA: u8 = 23;
/// AES-GCM's safe use under one key, 256 GiB. The connection then ends, and is replaced.
const MAX_RECORDS: u64 = 1 << 24;

/// The key of one direction of a connection.
pub struct Records {
    key: LessSafeKey,
    iv: [u8; NONCE_LEN],
    sequence: u64,
}

/// Ends the handshake, and gives the keys for sending and for receiving.
pub fn split(tls: rustls::Connection) -> io::Result<(Records, Records)> {
    let secrets = tls.dangerous_extract_secrets().map_err(io::Error::other)?;
    let records = |(sequence, secrets)| match secrets {
        ConnectionTrafficSecrets::Aes128Gcm { key, iv } => {
            Records::new(key.as_ref(), iv.as_ref(), sequence)
        }
        _ => None,
    };
    let both = records(secrets.tx).zip(records(secrets.rx));
    both.ok_or_else(|| violation("a cipher that was not offered"))
}

/// The whole length of the record that starts with `header`.
pub fn len(header: &[u8; HEADER]) -> io::Result<usize> {
    let body = usize::from(u16::from_be_bytes([header[3], header[4]]));
    if header[1] != 3 || body > MAX_BODY {
        return Err(violation("something that is not TLS"));
    }
    Ok(HEADER + body)
}

impl Records {
    pub fn new(key: &[u8], iv: &[u8], sequence: u64) -> Option<Self> {
        Some(Self {
            key: LessSafeKey::new(UnboundKey::new(&AES_128_GCM, key).ok()?),
            iv: iv.try_into().ok()?,
            sequence,
        })
    }

    /// Appends `content` to `out`, in as many records as it takes.
    pub fn seal(&mut self, content: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        for piece in content.chunks(MAX_CONTENT) {
            let [high, low] = ((piece.len() + TRAILER) as u16).to_be_bytes();
            let header = [APPLICATION_DATA, 3, 3, high, low];
            out.extend(header);
            let start = out.len();
            out.extend_from_slice(piece);
            out.push(APPLICATION_DATA);
            let (nonce, body) = (self.next_nonce()?, &mut out[start..]);
            let tag = self
                .key
                .seal_in_place_separate_tag(nonce, Aad::from(header), body);
            out.extend(
                tag.map_err(|_| io::Error::other("cannot encrypt"))?
                    .as_ref(),
            );
        }
        Ok(())
    }

    /// Decrypts the one whole record that is `bytes[start..]` to the front of `bytes`, and gives
    /// its content.
    pub fn open<'a>(&mut self, bytes: &'a mut [u8], start: usize) -> io::Result<&'a [u8]> {
        let altered = || io::Error::other("data was altered on the way");
        let header: [u8; HEADER] = *bytes[start..].first_chunk().ok_or_else(altered)?;
        let nonce = self.next_nonce()?;
        let opened = self
            .key
            .open_within(nonce, Aad::from(header), bytes, start + HEADER..);
        // An engine sends no padding, no alerts and no key updates.
        match opened.map_err(|_| altered())? {
            [content @ .., APPLICATION_DATA] => Ok(content),
            _ => Err(violation("a record that is not data")),
        }
    }

    fn next_nonce(&mut self) -> io::Result<Nonce> {
        if self.sequence >= MAX_RECORDS {
            return Err(io::Error::other(
                "the connection has sent all that one TLS key allows",
            ));
        }
        let mut nonce = self.iv;
        for (byte, count) in nonce[4..].iter_mut().zip(self.sequence.to_be_bytes()) {
            *byte ^= count;
        }
        self.sequence += 1;
        Ok(Nonce::assume_unique_for_key(nonce))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use rustls::Connection;

    use super::*;
    use crate::engine::net::{Fingerprint, Identity};

    fn deliver(mut bytes: &[u8], to: &mut Connection) -> Result<(), rustls::Error> {
        while !bytes.is_empty() {
            to.read_tls(&mut bytes).unwrap();
            to.process_new_packets()?;
        }
        Ok(())
    }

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
    ) -> Result<[Connection; 2], rustls::Error> {
        let mut client = dialler.dial([127, 0, 0, 1].into(), pinned).unwrap();
        let mut server = listener.accept().unwrap();
        while server.is_handshaking() {
            deliver(&output(&mut client), &mut server)?;
            deliver(&output(&mut server), &mut client)?;
        }
        Ok([client, server])
    }

    #[test]
    fn the_dialler_refuses_another_key_and_the_listener_learns_the_diallers() {
        let [a, b] = [(); 2].map(|()| Identity::generate().unwrap());
        let [_, server] = handshake(&a, &b, b.fingerprint).unwrap();
        assert_eq!(Fingerprint::of_peer(&server), Some(a.fingerprint));
        let refusal = handshake(&a, &b, a.fingerprint).unwrap_err();
        assert!(matches!(refusal, rustls::Error::InvalidCertificate(_)));
    }

    #[test]
    fn rustls_reads_our_records_and_we_read_its() {
        let [a, b] = [(); 2].map(|()| Identity::generate().unwrap());
        let [client, mut server] = handshake(&a, &b, b.fingerprint).unwrap();
        let (mut sending, mut receiving) = split(client).unwrap();
        for content in [vec![1], vec![2; MAX_CONTENT], vec![0; 300]] {
            let (mut sealed, mut read) = (Vec::new(), vec![9; content.len()]);
            sending.seal(&content, &mut sealed).unwrap();
            deliver(&sealed, &mut server).unwrap();
            server.reader().read_exact(&mut read).unwrap();
            assert_eq!(read, content);

            server.writer().write_all(&content).unwrap();
            assert_eq!(
                receiving.open(&mut output(&mut server), 0).unwrap(),
                content
            );
        }
    }

    #[test]
    fn a_key_is_not_used_beyond_its_limit() {
        let mut records = Records::new(&[0; 16], &[0; 12], MAX_RECORDS - 1).unwrap();
        assert!(records.seal(b"last", &mut Vec::new()).is_ok());
        assert!(records.seal(b"too many", &mut Vec::new()).is_err());
    }
}
