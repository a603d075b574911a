//! Signs and sends one request, and repeats it while that may help.

use std::error::Error as StdError;
use std::io::Read;
use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use ureq::SendBody;
use ureq::http::{self, Method};

use super::body::Bytes;
use super::bucket::Client;
use super::errors::{Refusal, Stop};
use super::login::Credentials;
use super::transport;
use crate::error::{Code, Error, Result};

pub type Response = http::Response<ureq::Body>;

const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
const IN_PATH: &AsciiSet = &IN_QUERY.remove(b'/');

const TRIES: u32 = 7;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Ends the tries early where each of them waits for a timeout.
const RETRY_FOR: Duration = Duration::from_secs(150);
const RENEWALS: u32 = 3;
/// Many objects may be denied, and each renewal may cost the caller a login.
const RENEW_AFTER_DENIAL: Duration = Duration::from_secs(30);
/// A server refuses a larger body by closing the connection, unless it is asked first.
const LARGEST_UNANNOUNCED: u64 = 256 << 10;
const LONGEST_XML: u64 = 32 << 20;

pub struct Request<'a> {
    method: Method,
    /// Below the store. None for the bucket.
    path: Option<&'a str>,
    query: Vec<String>,
    headers: Vec<(&'static str, String)>,
    pub body: Option<(Bytes<'a>, Range<u64>)>,
}

impl<'a> Request<'a> {
    pub fn new(method: Method, path: Option<&'a str>) -> Self {
        Self {
            method,
            path,
            query: Vec::new(),
            headers: Vec::new(),
            body: None,
        }
    }

    pub fn query(mut self, name: &str, value: &str) -> Self {
        let value = utf8_percent_encode(value, IN_QUERY);
        self.query.push(format!("{name}={value}"));
        self
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    fn reads(&self) -> bool {
        matches!(self.method, Method::GET | Method::HEAD)
    }

    /// Tells whether it had any.
    fn drop_conditions(&mut self) -> bool {
        let before = self.headers.len();
        self.headers.retain(|(name, _)| !name.starts_with("if-"));
        self.headers.len() < before
    }
}

/// Why one try failed.
pub enum Fault {
    /// No complete answer came.
    Broken(String),
    Refused(Refusal),
    Stopped(Error),
}

impl From<ureq::Error> for Fault {
    fn from(error: ureq::Error) -> Self {
        let error = error.into_io();
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => Self::Stopped(Error::permanent(
                Code::S3Refused,
                format!(
                    "the store's server has an {error}; check its certificate, or name its CA in \
                     this node's SSL_CERT_FILE or AWS_CA_BUNDLE"
                ),
            )),
            _ => Self::Broken(error.to_string()),
        }
    }
}

/// Counts failures, and pauses longer after each.
#[derive(Default)]
pub struct Tries {
    failed: u32,
    first: Option<Instant>,
}

impl Tries {
    /// False when it is time to give up.
    pub fn pause(&mut self) -> bool {
        self.failed += 1;
        let first = self.first.get_or_insert_with(Instant::now);
        let again = self.failed < TRIES && first.elapsed() < RETRY_FOR;
        if again {
            std::thread::sleep(FIRST_PAUSE * (1 << (self.failed - 1)));
        }
        again
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn needed<'a>(response: &'a Response, name: &str) -> Result<&'a str, Fault> {
    header(response, name).ok_or_else(|| Fault::Broken(format!("the answer has no {name}")))
}

/// The answer's body. S3 may send an error there after it has said 200.
pub fn xml<T: DeserializeOwned>(response: Response) -> Result<T, Fault> {
    let body = response.into_body().into_with_config().limit(LONGEST_XML);
    let body = body.read_to_vec()?;
    quick_xml::de::from_reader(&body[..]).map_err(|error| match Refusal::parse(500, &body) {
        refusal if refusal.code.is_empty() => {
            Fault::Broken(format!("the answer is not from an S3 server: {error}"))
        }
        mut refusal => {
            if refusal.code == "PreconditionFailed" {
                refusal.status = 412;
            }
            Fault::Refused(refusal)
        }
    })
}

impl Client<'_> {
    /// `take` gets a successful answer. If it fails, that try has failed.
    pub fn send<T>(
        self,
        mut request: Request,
        take: impl Fn(Response) -> Result<T, Fault>,
    ) -> Result<T, Stop> {
        let (keys, place) = (
            &self.bucket.keys,
            self.url(request.path.unwrap_or_default()),
        );
        let (mut tries, mut renewals, mut moved) = (Tries::default(), 0..RENEWALS, false);
        loop {
            (self.check)()?;
            let (credentials, region) = (keys.current(), self.bucket.region.lock().clone());
            let why = match self
                .attempt(&request, &credentials, &region)
                .and_then(&take)
            {
                Ok(value) => return Ok(value),
                Err(Fault::Stopped(error)) => return Err(error.into()),
                Err(Fault::Broken(why)) => why,
                Err(Fault::Refused(refusal)) if refusal.is_temporary() => refusal.describe(),
                Err(Fault::Refused(refusal)) => {
                    let mut renew = |interval| match renewals.next() {
                        Some(_) => keys.renew(&credentials, interval, self.check),
                        None => Ok(false),
                    };
                    let again = match &refusal.region {
                        Some(right) if *right != region && is_region(right) && !moved => {
                            *self.bucket.region.lock() = right.clone();
                            moved = true;
                            true
                        }
                        _ if refusal.blames_credentials() => renew(Duration::ZERO)?,
                        _ if refusal.is_denial() => renew(RENEW_AFTER_DENIAL)?,
                        // This server has no conditional writes. `doctor` reports that.
                        _ => refusal.status == 501 && request.drop_conditions(),
                    };
                    if again {
                        continue;
                    }
                    return Err(match refusal.stop(&place) {
                        Stop::Object(error) if error.code == Code::S3Denied && !request.reads() => {
                            Stop::Call(error)
                        }
                        stop => stop,
                    });
                }
            };
            if !tries.pause() {
                return Err(match request.path {
                    Some(path) if request.reads() => self.unreadable(path, &why),
                    _ => self.unavailable(&why).into(),
                });
            }
        }
    }

    /// If the server still answers otherwise, the fault is that object's alone.
    pub fn unreadable(self, path: &str, why: &str) -> Stop {
        if let Err(error) = self.first_listed(path) {
            return error.into();
        }
        let message = format!(
            "{} could not be read in several tries: {why}; check that object and the server",
            self.url(path)
        );
        Stop::Object(Error::temporary(Code::S3Unavailable, message))
    }

    fn unavailable(self, why: &str) -> Error {
        let fix = "check the network and store_endpoint_url";
        Error::temporary(
            Code::S3Unavailable,
            format!("{}: {why}; {fix}", self.bucket),
        )
    }

    /// With the bucket's name before it, as it stands in a url.
    pub fn encoded(self, path: Option<&str>) -> String {
        let (name, prefix) = (&self.bucket.name, &self.bucket.prefix);
        let whole = path.map_or(format!("/{name}"), |path| format!("/{name}/{prefix}{path}"));
        utf8_percent_encode(&whole, IN_PATH).to_string()
    }

    fn attempt(
        self,
        request: &Request,
        credentials: &Credentials,
        region: &str,
    ) -> Result<Response, Fault> {
        let mut url =
            self.bucket.endpoint.replace("{region}", region) + &self.encoded(request.path);
        if !request.query.is_empty() {
            url = format!("{url}?{}", request.query.join("&"));
        }
        let agent = transport::agent(&url, &self.bucket.trust).map_err(Fault::Stopped)?;
        let invalid = || {
            let fix = "check store_endpoint_url, store_region and the credentials";
            let message = format!("{}: no valid request can be made; {fix}", self.bucket);
            Fault::Stopped(Error::permanent(Code::S3Refused, message))
        };
        let mut signed = signed(request, &url, credentials, region).map_err(|_| invalid())?;
        let (bytes, range) = request.body.clone().unwrap_or((Bytes::Memory(&[]), 0..0));
        let (mut content, size) = (bytes.reader(&range, self.check), range.end - range.start);
        if size > LARGEST_UNANNOUNCED {
            signed = signed.header("expect", "100-continue");
        }
        let signed = signed.body(()).map_err(|_| invalid())?;
        // A server may be silent while it copies an object or joins its parts.
        let copies = |(name, _): &(&str, String)| *name == "x-amz-copy-source";
        let works = request.method == Method::POST || request.headers.iter().any(copies);
        let stall = transport::STALL * if works { 5 } else { 1 };
        let patient = agent.configure_request(signed);
        let mut signed = patient.timeout_per_read(Some(stall)).build();
        let response = if matches!(request.method, Method::PUT | Method::POST) {
            signed.headers_mut().insert("content-length", size.into());
            agent.run(signed.map(|()| SendBody::from_reader(&mut content)))?
        } else {
            agent.run(signed)?
        };
        if response.status().is_success() {
            return Ok(response);
        }
        let region = header(&response, "x-amz-bucket-region").map(String::from);
        let (status, mut body) = (response.status().as_u16(), Vec::new());
        let mut reader = response.into_body().into_reader().take(1 << 16);
        reader.read_to_end(&mut body).map_err(ureq::Error::from)?;
        let mut refusal = Refusal::parse(status, &body);
        refusal.region = region.or(refusal.region);
        // An answer to HEAD never has a body to name the code in.
        if request.method == Method::HEAD && status == 404 {
            refusal.code = "NoSuchKey".into();
        }
        Err(Fault::Refused(refusal))
    }
}

/// It becomes part of a host's name.
fn is_region(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-')
}

/// The signature covers a body through its `content-md5`.
fn signed(
    request: &Request,
    url: &str,
    credentials: &Credentials,
    region: &str,
) -> Result<http::request::Builder, Box<dyn StdError>> {
    let uri: http::Uri = url.parse()?;
    if !matches!(uri.scheme_str(), Some("http" | "https")) {
        return Err("no scheme".into());
    }
    let Credentials { key, secret, token } = credentials.clone();
    let token = token.filter(|token| !token.is_empty());
    let identity =
        aws_credential_types::Credentials::new(key, secret, token, None, "caller").into();
    let mut settings = SigningSettings::default();
    settings.percent_encoding_mode = PercentEncodingMode::Single;
    settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
    settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
    let parameters = SigningParams::builder()
        .identity(&identity)
        .region(region)
        .name("s3")
        .time(SystemTime::now())
        .settings(settings)
        .build()?;
    let host = [("host", uri.authority().ok_or("no host")?.as_str())];
    let own = request
        .headers
        .iter()
        .map(|(name, value)| (*name, &**value));
    let (own, method) = (own.chain(host), request.method.as_str());
    let signable = SignableRequest::new(method, url, own.clone(), SignableBody::UnsignedPayload)?;
    let (signature, _) = sign(signable, &parameters.into())?.into_parts();
    let builder = http::Request::builder().method(method).uri(&uri);
    let headers = own.chain(signature.headers());
    Ok(headers.fold(builder, |builder, (name, value)| {
        builder.header(name, value)
    }))
}
