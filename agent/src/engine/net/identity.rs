//! The engine's key, and TLS 1.3 with raw public keys (RFC 7250) that are pinned by fingerprint.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::ring::{cipher_suite, kx_group, sign};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, DistinguishedName,
    ServerConfig, ServerConnection, SignatureScheme,
};
use serde::{Deserialize, Serialize};

use crate::error::{Code, Error, Result};

/// Names the version of `frame`. Engines that differ in it fail the handshake.
pub fn wire_name() -> &'static str {
    // Kept whole in the program, where a test changes it to make an engine of another version.
    std::hint::black_box("shotrelay/3")
}

type Verdict<T> = Result<T, rustls::Error>;

/// The BLAKE3 hash of a public key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Fingerprint(blake3::Hash);

impl Fingerprint {
    pub fn of_peer(tls: &Connection) -> Option<Self> {
        Some(Self(blake3::hash(tls.peer_certificates()?.first()?)))
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let hash = blake3::Hash::from_hex(text);
        hash.map(Self)
            .map_err(|_| "`peer` must be the fingerprint that engine_open gave")
    }
}

impl From<Fingerprint> for String {
    fn from(fingerprint: Fingerprint) -> Self {
        fingerprint.0.to_string()
    }
}

/// A key that exists only in this process's memory.
pub struct Identity {
    pub fingerprint: Fingerprint,
    key: Arc<CertifiedKey>,
    provider: Arc<CryptoProvider>,
    server: Arc<ServerConfig>,
}

impl Identity {
    pub fn generate() -> Result<Self> {
        Self::try_generate().map_err(|error| {
            Error::permanent(
                Code::EngineFailed,
                format!("cannot make the engine's key: {error}"),
            )
        })
    }

    fn try_generate() -> Result<Self, Box<dyn std::error::Error>> {
        let private =
            Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).map_err(|_| "no random bytes")?;
        let signer = sign::any_eddsa_type(&private.as_ref().into())?;
        let public = signer.public_key().ok_or("no public half")?.to_vec();
        let fingerprint = Fingerprint(blake3::hash(&public));
        let key = Arc::new(CertifiedKey::new(vec![public.into()], signer));
        // A cold start makes a thousand handshakes within a round trip, so they must be cheap.
        // ring, because its AES-GCM is twice as fast as aws-lc's on processors without AVX-512.
        #[allow(deprecated, reason = "it only lacks post-quantum key exchange")]
        let provider = Arc::new(CryptoProvider {
            cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256],
            kx_groups: vec![kx_group::X25519],
            ..rustls::crypto::ring::default_provider()
        });
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(Arc::new(Verifier {
                provider: provider.clone(),
                expected: None,
            }))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(
                key.clone(),
            )));
        server.alpn_protocols = vec![wire_name().into()];
        server.send_tls13_tickets = 0;
        Ok(Self {
            fingerprint,
            key,
            provider,
            server: server.into(),
        })
    }

    /// Lets any key finish the handshake, since the call that pins it may be yet to come. The
    /// listener then gives the connection only to a session whose `peer` is that key.
    pub fn accept(&self) -> io::Result<Connection> {
        let connection = ServerConnection::new(self.server.clone());
        connection.map(Into::into).map_err(io::Error::other)
    }

    pub fn dial(&self, address: IpAddr, peer: Fingerprint) -> io::Result<Connection> {
        let key = AlwaysResolvesClientRawPublicKeys::new(self.key.clone());
        let mut client = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier {
                provider: self.provider.clone(),
                expected: Some(peer),
            }))
            .with_client_cert_resolver(Arc::new(key));
        client.alpn_protocols = vec![wire_name().into()];
        client.resumption = Resumption::disabled();
        let connection = ClientConnection::new(client.into(), address.into());
        connection.map(Into::into).map_err(io::Error::other)
    }
}

#[derive(Debug)]
struct Verifier {
    provider: Arc<CryptoProvider>,
    /// The listener's key, which a dialler knows beforehand.
    expected: Option<Fingerprint>,
}

/// The part that rustls's two verifier traits share: the peer must hold the key that it shows.
macro_rules! proof_of_possession {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Verdict<HandshakeSignatureValid> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Verdict<HandshakeSignatureValid> {
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(
                message,
                &key.as_ref().into(),
                signature,
                algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Verifier {
    proof_of_possession!();

    fn verify_server_cert(
        &self,
        key: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        if self.expected == Some(Fingerprint(blake3::hash(key))) {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(rustls::CertificateError::ApplicationVerificationFailure.into())
        }
    }
}

impl ClientCertVerifier for Verifier {
    proof_of_possession!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Verdict<ClientCertVerified> {
        Ok(ClientCertVerified::assertion())
    }
}
