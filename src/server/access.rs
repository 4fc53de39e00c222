//! Who may call: the API keys, and browsers' origins.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, RETRY_AFTER};
use axum::http::{HeaderValue, Method};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::arrival::REQUEST_ID;
use super::error::ApiError;
use crate::monitor::Tier;

/// The tier that a request's key is bound to. It is kept in the request's extensions.
#[derive(Clone, Copy)]
pub(super) struct BoundTier(pub Tier);

/// Without an `api_key`, a request needs no key.
#[derive(Default)]
pub(super) struct Keys {
    pub api_key: Option<String>,
    pub tier_keys: Vec<(Tier, String)>,
}

impl Keys {
    pub fn only(api_key: Option<String>) -> Arc<Self> {
        Arc::new(Self { api_key, ..Self::default() })
    }
}

pub(super) async fn require_key(State(keys): State<Arc<Keys>>, mut request: Request, next: Next) -> Response {
    let given = bearer(&request);
    let matches = |key: &str| given.is_some_and(|given| given.ct_eq(key.as_bytes()).into());
    let bound = keys.tier_keys.iter().find(|(_, key)| matches(key)).map(|&(tier, _)| BoundTier(tier));
    if bound.is_none() && !keys.api_key.as_deref().is_none_or(matches) {
        return ApiError::bad_key().into_response();
    }
    if let Some(bound) = bound {
        request.extensions_mut().insert(bound);
    }
    next.run(request).await
}

/// It answers preflights itself, which carry no key.
pub(super) fn cors(origins: &[String]) -> Option<CorsLayer> {
    let origins = Some(origins.to_vec()).filter(|origins| !origins.is_empty())?;
    let is_allowed = move |origin: &HeaderValue, _: &_| {
        origins.iter().any(|allowed| allowed == "*" || allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes()))
    };
    let layer =
        CorsLayer::new().allow_origin(AllowOrigin::predicate(is_allowed)).allow_methods([Method::GET, Method::POST]);
    Some(layer.allow_headers(AllowHeaders::mirror_request()).expose_headers([RETRY_AFTER, REQUEST_ID]))
}

fn bearer(request: &Request) -> Option<&[u8]> {
    let (scheme, key) = request.headers().get(AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| key.trim_ascii())
}
