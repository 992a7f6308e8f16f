//! Who may use the server: its keys, and the host names that it answers to.

use super::error::ApiError;
use crate::http::{is_loopback_name, is_same_site, random_id};
use anyhow::{Result, ensure};
use axum::http::{HeaderMap, StatusCode, header};
use sha2::{Digest, Sha256};
use std::net::IpAddr;
use std::sync::Arc;
use subtle::ConstantTimeEq;

const KEY_VARIABLE: &str = "RILLET_API_KEY";

/// The holder of one key. Its id is a secret, and is the `cache_salt` of its requests.
#[derive(Clone, PartialEq)]
pub struct Tenant(pub Arc<str>);

pub struct Access {
    /// Keys are compared as digests, so that the time tells nothing of their lengths either.
    keys: Vec<([u8; 32], Tenant)>,
    host_names: Vec<String>,
    is_on_network: bool,
}

impl Access {
    /// Also gives the key, if it had to make one.
    pub fn new(given: &[String], address: IpAddr, host_names: &[String]) -> Result<(Self, Option<String>)> {
        let listed = std::env::var_os(KEY_VARIABLE).filter(|_| given.is_empty());
        let listed = listed.map(|keys| keys.to_string_lossy().split(',').map(|key| key.trim().to_owned()).collect());
        let mut keys: Vec<String> = listed.unwrap_or_else(|| given.to_vec());
        ensure!(
            keys.iter().all(|key| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic())),
            "a key in --api-key or {KEY_VARIABLE} is empty, or has a space or a character beyond ASCII"
        );
        if let Some(name) = host_names.iter().find(|name| name.is_empty() || name.contains([':', '/', '*'])) {
            anyhow::bail!("--allow-host is `{name}`; give one host's name, with no scheme or port");
        }
        let new_key = keys.is_empty().then(|| random_id().map(|id| format!("sk-{id}"))).transpose()?;
        keys.extend(new_key.clone());
        let tenant = |key: &String| Ok((Sha256::digest(key).into(), Tenant(random_id()?.into())));
        let keys = keys.iter().map(tenant).collect::<Result<_>>()?;
        Ok((Self { keys, host_names: host_names.to_vec(), is_on_network: !address.is_loopback() }, new_key))
    }

    pub fn check_site(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        // A site can point its name at this server, but it cannot do that with an address.
        let is_own_address = |name: &str| {
            let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
            address.is_ok_and(|address| self.is_on_network || address.is_loopback())
        };
        let is_allowed = |name: &str| self.host_names.iter().any(|own| own.eq_ignore_ascii_case(name));
        if is_same_site(headers, |name| is_loopback_name(name) || is_own_address(name) || is_allowed(name)) {
            return Ok(());
        }
        let message = "the request has another site as its Host or Origin; the flag --allow-host adds a host name";
        Err(ApiError::new(StatusCode::FORBIDDEN, "forbidden_site", message))
    }

    pub fn tenant(&self, headers: &HeaderMap) -> Result<Tenant, ApiError> {
        let credentials = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let key = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, key)| key);
        let digest = Sha256::digest(key.trim());
        let known = self.keys.iter().find(|(own, _)| own[..].ct_eq(&digest).into());
        known.map(|(_, tenant)| tenant.clone()).ok_or_else(|| {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message)
        })
    }
}
