//! Which web pages may reach the server through a visitor's browser.
//!
//! A server on loopback with no key is meant for this machine's users, but any page in their browser can send it
//! requests. A cross-site request is recognised by its `Origin` header, and DNS rebinding by its `Host` header.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{HOST, ORIGIN, RETRY_AFTER};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::body;
use super::error::ApiError;
use super::head::REQUEST_ID;

/// In either list, `*` allows all.
pub(super) struct AllowedSites {
    pub origins: Vec<String>,
    /// Names for this server besides `localhost` and the loopback addresses.
    pub hosts: Vec<String>,
}

impl AllowedSites {
    /// Lets the allowed origins read the routes' answers. With `refuses_others`, no other site reaches the routes.
    pub fn apply(self, mut routes: Router, refuses_others: bool) -> Router {
        let sites = Arc::new(self);
        if !sites.origins.is_empty() {
            routes = routes.layer(cors(Arc::clone(&sites)));
        }
        if refuses_others {
            routes = routes.layer(from_fn_with_state(sites, refuse_other_sites));
        }
        routes
    }

    fn check(&self, headers: &HeaderMap) -> Result<(), String> {
        let text = |name| headers.get(name).map(|value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()));
        let host = text(HOST).unwrap_or_default();
        // Browsers always send a host, so a request without one is not from a web page.
        if !host.is_empty() && !self.allows_host(&host) {
            return Err(format!(
                "{host:?} is not a name of this machine; if a proxy forwards it, allow it with --allow-host, or set --api-key"
            ));
        }
        let Some(origin) = text(ORIGIN) else { return Ok(()) };
        let is_own_page = origin.split_once("://").is_some_and(|(_, site)| site.eq_ignore_ascii_case(&host));
        if is_own_page || is_listed(&self.origins, &origin) {
            return Ok(());
        }
        Err(format!("pages of {origin:?} may not use this server; allow them with --allow-origin, or set --api-key"))
    }

    fn allows_host(&self, host_and_port: &str) -> bool {
        let Ok(authority) = host_and_port.parse::<Authority>() else { return false };
        let name = authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase();
        let is_local = match name.parse::<IpAddr>() {
            Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
            // Browsers resolve these themselves, always to loopback (RFC 6761).
            Err(_) => name == "localhost" || name.ends_with(".localhost"),
        };
        is_local || is_listed(&self.hosts, &name)
    }
}

fn is_listed(allowed: &[String], name: &str) -> bool {
    allowed.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(name))
}

/// The layer answers preflight requests itself, before the key is checked, because they carry no key.
fn cors(sites: Arc<AllowedSites>) -> CorsLayer {
    let is_allowed =
        move |origin: &HeaderValue, _: &_| origin.to_str().is_ok_and(|origin| is_listed(&sites.origins, origin));
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(is_allowed))
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([RETRY_AFTER, REQUEST_ID])
}

async fn refuse_other_sites(State(sites): State<Arc<AllowedSites>>, request: Request, next: Next) -> Response {
    let Err(reason) = sites.check(request.headers()) else { return next.run(request).await };
    body::discard(request.into_body()).await;
    ApiError::new(StatusCode::FORBIDDEN, reason).into_response()
}
