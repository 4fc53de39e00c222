//! The API keys.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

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

fn bearer(request: &Request) -> Option<&[u8]> {
    let (scheme, key) = request.headers().get(AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| key.trim_ascii())
}
