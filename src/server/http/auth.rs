//! Who is calling: the API keys, and what a caller's credential entitles it to.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use stepwatch_timing::Tier;
use subtle::ConstantTimeEq;

use super::error::ApiError;
use crate::random::secret_hash;

/// Where clients and gateways put a key. A proxy in front of us may be the one that checks it.
const CREDENTIAL_HEADERS: [&str; 4] = ["authorization", "x-api-key", "api-key", "x-goog-api-key"];

/// Without an `api_key`, a request needs no key, unless its tier has one.
#[derive(Default)]
pub struct ApiKeys {
    pub api_key: Option<String>,
    pub tier_keys: Vec<(Tier, String)>,
}

impl ApiKeys {
    pub fn only(api_key: Option<String>) -> Arc<Self> {
        Arc::new(Self { api_key, ..Self::default() })
    }

    fn has_key_for(&self, tier: Tier) -> bool {
        self.tier_keys.iter().any(|&(keyed, _)| keyed == tier)
    }

    /// Returns `None` if the caller is not authorised.
    fn role_of(self: &Arc<Self>, bearer: Option<&[u8]>) -> Option<Role> {
        let matches = |key: &str| bearer.is_some_and(|bearer| bearer.ct_eq(key.as_bytes()).into());
        if let Some(&(tier, _)) = self.tier_keys.iter().find(|(_, key)| matches(key)) {
            return Some(Role::Bound(tier));
        }
        match &self.api_key {
            Some(key) => matches(key).then_some(Role::Unrestricted),
            None if self.tier_keys.is_empty() => Some(Role::Unrestricted),
            // A request for an unknown tier gets the default one, so if that has a key, every request needs a key.
            None if self.has_key_for(Tier::default()) => None,
            None => Some(Role::Anonymous(Arc::clone(self))),
        }
    }
}

#[derive(Clone, Default)]
enum Role {
    /// It has the main key, or the server has no keys.
    #[default]
    Unrestricted,
    /// It has this tier's key.
    Bound(Tier),
    /// It has no key, on a server where only some tiers have one.
    Anonymous(Arc<ApiKeys>),
}

/// The sender of an authorised request. It is kept in the request's extensions.
#[derive(Clone, Default)]
pub struct Caller {
    role: Role,
    /// A digest of the credentials that it sent, whether or not they were checked.
    credential: Option<u128>,
}

impl Caller {
    /// The tier of a request that asks for `asked`.
    pub fn tier(&self, asked: Tier) -> Result<Tier, ApiError> {
        match &self.role {
            Role::Bound(tier) => Ok(*tier),
            Role::Anonymous(keys) if keys.has_key_for(asked) => {
                let problem = format!("the tier {asked} needs its key; send it as `Authorization: Bearer KEY`");
                let mut refusal = ApiError::invalid("service_tier", problem);
                refusal.status = StatusCode::FORBIDDEN;
                Err(refusal)
            }
            Role::Anonymous(_) | Role::Unrestricted => Ok(asked),
        }
    }

    /// The priority of a request that asks for `asked`. Lower runs sooner, and only the main key may overtake a tier
    /// that has a key.
    pub fn priority(&self, asked: i64) -> i64 {
        match self.role {
            Role::Unrestricted => asked,
            Role::Bound(_) => 0,
            Role::Anonymous(_) => asked.max(0),
        }
    }

    /// The prefix cache's salt. Only requests with the same credential and the same `cache_salt` share cached prefixes.
    pub fn cache_salt(&self, asked: Option<&str>) -> Option<String> {
        let is_salted = self.credential.is_some() || asked.is_some();
        is_salted.then(|| format!("{:x}", secret_hash((self.credential, asked))))
    }
}

pub async fn require_key(State(keys): State<Arc<ApiKeys>>, mut request: Request, next: Next) -> Response {
    let Some(role) = keys.role_of(request.headers().get(AUTHORIZATION).and_then(bearer)) else {
        return ApiError::bad_key().into_response();
    };
    let credential = credential(request.headers());
    request.extensions_mut().insert(Caller { role, credential });
    next.run(request).await
}

fn credential(headers: &HeaderMap) -> Option<u128> {
    let values = CREDENTIAL_HEADERS.iter().flat_map(|&name| headers.get_all(name));
    let keys: Vec<&[u8]> = values.map(|value| bearer(value).unwrap_or(value.as_bytes())).collect();
    (!keys.is_empty()).then(|| secret_hash(keys))
}

fn bearer(value: &HeaderValue) -> Option<&[u8]> {
    let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| key.trim_ascii())
}
