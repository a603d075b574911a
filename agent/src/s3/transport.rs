//! HTTP connections, through this node's proxy. All calls share them.

use std::collections::BTreeMap;
use std::env;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use parking_lot::Mutex;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{ConnectProxyConnector, Connector, NextTimeout, TcpConnector};
use ureq::{Agent, Proxy};

use super::tls::{Tls, Trust};
use crate::error::{Code, Error, Result};
use crate::os::names;

/// A connection that is quiet for this long is given up.
pub const STALL: Duration = Duration::from_secs(60);
const CONNECT: Duration = Duration::from_secs(15);
const IDLE_CONNECTIONS: usize = 64;

/// The variable that names the proxy, and the certificates to accept.
type Way = (Option<&'static str>, Trust);

pub fn agent(url: &str, trust: &Trust) -> Result<Agent> {
    static AGENTS: Mutex<BTreeMap<Way, Result<Agent>>> = Mutex::new(BTreeMap::new());
    let through = match url.starts_with("https:") {
        _ if in_a_range(url, &variable("NO_PROXY").unwrap_or_default()) => None,
        true => Some("HTTPS_PROXY"),
        false => Some("HTTP_PROXY"),
    };
    let make = || Ok(build(through.map_or(Ok(None), proxy)?, trust));
    let mut agents = AGENTS.lock();
    agents
        .entry((through, trust.clone()))
        .or_insert_with(make)
        .clone()
}

#[derive(Debug)]
struct Names;

impl Resolver for Names {
    fn resolve(
        &self,
        uri: &Uri,
        _: &Config,
        _: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        const MOST: usize = 16;
        let usual = if uri.scheme_str() == Some("https") {
            443
        } else {
            80
        };
        let found = names::resolve(host_of(uri), uri.port_u16().unwrap_or(usual));
        let mut addresses = self.empty();
        for address in found
            .map_err(|_| ureq::Error::HostNotFound)?
            .into_iter()
            .take(MOST)
        {
            addresses.push(address);
        }
        Ok(addresses)
    }
}

fn host_of(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

/// ureq takes each entry of NO_PROXY for a name, also one like `10.0.0.0/8`.
fn in_a_range(url: &str, entries: &str) -> bool {
    let uri = url.parse::<Uri>().unwrap_or_default();
    let mut ranges = entries
        .split(',')
        .flat_map(|entry| entry.trim().parse::<IpNet>());
    host_of(&uri)
        .parse::<IpAddr>()
        .is_ok_and(|address| ranges.any(|range| range.contains(&address)))
}

fn build(proxy: Option<Proxy>, trust: &Trust) -> Agent {
    let config = Agent::config_builder()
        .proxy(proxy)
        .http_status_as_error(false)
        // A redirect would take the session token to another host.
        .max_redirects(0)
        .user_agent(concat!("shotrelay/", env!("CARGO_PKG_VERSION")))
        .max_idle_connections(IDLE_CONNECTIONS)
        .max_idle_connections_per_host(IDLE_CONNECTIONS)
        .timeout_connect(Some(CONNECT))
        .timeout_per_read(Some(STALL))
        .timeout_per_write(Some(STALL));
    let connector = ().chain(ConnectProxyConnector::default());
    let connector = connector.chain(TcpConnector::default());
    Agent::with_parts(
        config.build(),
        connector.chain(Tls::new(trust.clone())),
        Names,
    )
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_may_have_ranges() {
        let direct = |url| in_a_range(url, "lab, 127.1.0.0/16,::1/128");
        assert!(direct("https://127.1.2.3:9000/a") && direct("http://[::1]/a"));
        assert!(!direct("https://127.2.2.3/a") && !direct("https://lab/a"));
    }
}
