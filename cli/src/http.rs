//! What the servers of `rillet live` and `rillet serve` share: secrets, and the checks that keep other sites' pages out.

use anyhow::Result;
use axum::http::{HeaderMap, header};

/// 128 random bits, in hexadecimal.
pub fn random_id() -> Result<String> {
    Ok(format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?))
}

pub fn is_loopback_name(name: &str) -> bool {
    ["127.0.0.1", "localhost", "[::1]"].iter().any(|own| own.eq_ignore_ascii_case(name))
}

/// Whether a request names this server as its Host, and comes from no other site. The first stops a site whose name leads
/// here, and the second one that posts here. A tunnel may change the port.
pub fn is_same_site(headers: &HeaderMap, is_own_name: impl Fn(&str) -> bool) -> bool {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    let (name, port) = host.rsplit_once(':').filter(|_| !host.ends_with(']')).unwrap_or((host, "80"));
    let is_own_origin = |origin| origin == format!("http://{host}").as_str();
    is_own_name(name) && port.parse::<u16>().is_ok() && headers.get_all(header::ORIGIN).iter().all(is_own_origin)
}
