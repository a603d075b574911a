//! HTTP connections, with this node's certificates and proxy. All calls share them.

use std::env;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rustls_native_certs::{load_certs_from_paths, load_native_certs};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

use crate::error::{Code, Error, Result};

/// A connection that is quiet for this long is given up.
pub const STALL: Duration = Duration::from_secs(60);
const CONNECT: Duration = Duration::from_secs(15);
const IDLE_CONNECTIONS: usize = 64;

pub fn agent(url: &str) -> Result<Agent> {
    static SECURE: LazyLock<Result<Agent>> = LazyLock::new(|| build("HTTPS_PROXY"));
    static PLAIN: LazyLock<Result<Agent>> = LazyLock::new(|| build("HTTP_PROXY"));
    match url.starts_with("https:") {
        true => SECURE.clone(),
        false => PLAIN.clone(),
    }
}

fn build(proxy_variable: &str) -> Result<Agent> {
    #[allow(deprecated, reason = "it only lacks post-quantum key exchange")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider)
        .root_certs(roots());
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(proxy(proxy_variable)?)
        .http_status_as_error(false)
        // A redirect would take the session token to another host.
        .max_redirects(0)
        .user_agent(concat!("shotrelay/", env!("CARGO_PKG_VERSION")))
        .max_idle_connections(IDLE_CONNECTIONS)
        .max_idle_connections_per_host(IDLE_CONNECTIONS)
        .timeout_connect(Some(CONNECT))
        .timeout_per_read(Some(STALL))
        .timeout_per_write(Some(STALL));
    Ok(config.build().new_agent())
}

/// The system's, and those that `SSL_CERT_FILE`, `SSL_CERT_DIR` and `AWS_CA_BUNDLE` name.
fn roots() -> RootCerts {
    let mut roots = load_native_certs().certs;
    let bundle = variable("AWS_CA_BUNDLE");
    // The library leaves the system's out when this is set.
    let system = variable("SSL_CERT_FILE").map(|_| Path::new("/etc/ssl/certs"));
    roots.extend(load_certs_from_paths(bundle.as_ref().map(Path::new), system).certs);
    let owned = |der: &[u8]| Certificate::from_der(der).to_owned();
    RootCerts::from(roots.iter().map(|root| owned(root)))
}

/// By the rules of s5cmd, which stages on the same node. ureq's own ignore the scheme.
fn proxy(name: &str) -> Result<Option<Proxy>> {
    let Some(url) = variable(name) else {
        return Ok(None);
    };
    let invalid = || {
        let message = format!("this node's {name} must be like http://host:port");
        Error::permanent(Code::S3Refused, message)
    };
    let given = Proxy::new(&url).map_err(|_| invalid())?;
    if !given.protocol().to_string().starts_with("HTTP") {
        return Err(invalid());
    }
    let mut proxy = Proxy::builder(given.protocol())
        .host(given.host())
        .port(given.port());
    if let Some(user) = given.username() {
        proxy = proxy.username(user);
        proxy = proxy.password(given.password().unwrap_or_default());
    }
    let direct = variable("NO_PROXY").unwrap_or_default() + ",localhost,127.0.0.1,[::1]";
    for host in direct.split(',').map(str::trim).filter(|h| !h.is_empty()) {
        proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    proxy.build().map(Some).map_err(|_| invalid())
}

fn variable(name: &str) -> Option<String> {
    let set = |name: String| env::var(name).ok().filter(|value| !value.is_empty());
    set(name.into()).or_else(|| set(name.to_lowercase()))
}
