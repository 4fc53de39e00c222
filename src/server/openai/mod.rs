//! The OpenAI API. A request takes this path: `submit_request` reads its body and has `request` parse it, `completion`
//! tokenises and submits it, and `response` sends its deltas in the shapes of `schema`.

mod fields;
mod formats;
mod logprobs;
mod messages;
mod request;
mod response;
mod responses;
mod schema;
#[cfg(test)]
mod tests;
mod tokens;
mod tools;
mod unsupported;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::extract::{OriginalUri, Path, Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::from_fn_with_state;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use stepwatch_timing::FleetReader;

use self::fields::Document;
use self::response::Reply;
use self::responses::{ItemStore, OwnItems};
use self::schema::{Endpoint, random_id, unix_time};
use super::completion::{Completion, CompletionRequest};
use super::http::{ApiError, ApiKeys, RequestHead, require_key, run_blocking, with_ids_and_json_errors};
use super::intake::Intake;
use super::memory::{Reservation, size_of_json};
use super::state::{AppState, ServerConfig};
use super::{completion, operations};
use crate::Engine;
use crate::text::{Grammar, Tokenizer};

/// `/v1`, `/tokenize`, `/detokenize`, `/health`, `/live`, `/metrics`, `/debug` and the live page. The router has no fallback
/// outside `/v1`, so it can be merged or nested. The engine may still be loading.
///
/// ```no_run
/// use stepwatch::server::{ServerConfig, routes};
/// use stepwatch::text::Tokenizer;
///
/// # fn app(engine: stepwatch::Engine) -> Result<axum::Router, stepwatch::ModelError> {
/// let llm = routes(engine, Tokenizer::open("models/SmolLM2-135M-Instruct")?, ServerConfig::new("smol"));
/// let app = axum::Router::new().nest("/llm", llm);
/// # Ok(app)
/// # }
/// ```
pub fn routes(engine: Engine, tokenizer: Tokenizer, config: ServerConfig) -> Router {
    routes_while_loading(engine, Arc::new(OnceLock::from(tokenizer)), config)
}

/// As [`routes`], for a tokenizer that is set later. Until then `/health` and completions answer 503.
#[doc(hidden)]
pub fn routes_while_loading(engine: Engine, tokenizer: Arc<OnceLock<Tokenizer>>, config: ServerConfig) -> Router {
    let monitor = engine.monitor().reader();
    let keys = Arc::new(ApiKeys { api_key: config.api_key.clone(), tier_keys: config.tier_keys.clone() });
    let check_key = from_fn_with_state(keys, require_key);
    let state = Arc::new(AppState::new(engine, Arc::clone(&tokenizer), config));
    let unready = move |fleet: &FleetReader| {
        fleet.unready().or_else(|| tokenizer.get().is_none().then(|| "loading the tokenizer".to_owned()))
    };
    let routes = operations::routes(monitor.clone().into(), state.config.api_key.clone(), unready)
        .merge(operations::live_route(monitor))
        .nest("/v1", v1_routes(Arc::clone(&state)).layer(check_key.clone()))
        .merge(token_routes(state).route_layer(check_key));
    with_ids_and_json_errors(routes)
}

fn v1_routes(state: Arc<AppState>) -> Router {
    let started = unix_time();
    let models = move |State(state): State<Arc<AppState>>| async move {
        Json(json!({"object": "list", "data": [model_card(&state, started)]}))
    };
    let model = move |State(state): State<Arc<AppState>>, Path(name): Path<String>| async move {
        state.check_model(&name).map(|()| Json(model_card(&state, started)))
    };
    let items = Arc::<ItemStore>::default();
    Router::new()
        .route("/completions", post(|State(state), request| complete(Endpoint::Completions, state, request)))
        .route("/chat/completions", post(|State(state), request| complete(Endpoint::Chat, state, request)))
        .route("/responses", post(move |State(state), request| respond(state, Arc::clone(&items), request)))
        .route("/models", get(models))
        .route("/models/{*name}", get(model))
        .method_not_allowed_fallback(|method, uri| no_route(StatusCode::METHOD_NOT_ALLOWED, method, uri))
        .fallback(|method, uri| no_route(StatusCode::NOT_FOUND, method, uri))
        .with_state(state)
}

fn token_routes(state: Arc<AppState>) -> Router {
    let route = |answer: fn(&AppState, Document, &Reservation) -> Result<Response, ApiError>| {
        post(move |State(state): State<Arc<AppState>>, request: Request| async move {
            let memory = state.memory.reservation();
            let body = memory.read_body(request.into_body()).await?;
            let permit = state.memory.parsing_permit(body.len()).await;
            run_blocking(move || {
                let _permit = permit;
                answer(&state, Document::parse(&body)?, &memory)
            })
            .await?
        })
    };
    Router::new()
        .route("/tokenize", route(tokens::tokenize))
        .route("/detokenize", route(tokens::detokenize))
        .with_state(state)
}

/// A client that goes away drops this future or the stream that it returns, which cancels its generations.
async fn complete(endpoint: Endpoint, state: Arc<AppState>, request: Request) -> Result<Response, ApiError> {
    let parse = move |state: &AppState, body: &[u8], intake: &mut Intake| {
        let (tokenizer, _) = state.loaded()?;
        let (mut request, options) = request::parse(endpoint, body, tokenizer.default_sampling())?;
        let prefix = if endpoint == Endpoint::Chat { "chatcmpl-" } else { "cmpl-" };
        let id = identify(&mut request, prefix, options.stream, intake)?;
        Ok((request, (id, options, tokenizer.clone())))
    };
    let created = unix_time();
    let model = state.config.model_name.clone();
    let (completion, (id, options, tokenizer)) = submit_request(endpoint, state, request, parse).await?;
    Reply { endpoint, options, id, created, model, tokenizer, completion }.send().await
}

async fn respond(state: Arc<AppState>, store: Arc<ItemStore>, request: Request) -> Result<Response, ApiError> {
    let parse = move |state: &AppState, body: &[u8], intake: &mut Intake| {
        let (tokenizer, _) = state.loaded()?;
        let stored = OwnItems { store, owner: intake.caller.cache_salt(None) };
        let (mut request, options, context) = responses::parse(body, tokenizer.default_sampling(), stored)?;
        intake.memory.grow(context.settings.values().map(size_of_json).sum())?;
        let id = identify(&mut request, "resp_", options.stream, intake)?;
        Ok((request, (id, context, options.stream)))
    };
    let (completion, (id, context, is_streamed)) = submit_request(Endpoint::Chat, Arc::clone(&state), request, parse)
        .await
        .map_err(responses::rename_error_fields)?;
    responses::Reply::new(id, &state.config.model_name, context, completion).send(is_streamed).await
}

/// Where a request stands once its body is parsed.
enum Parsed {
    Submitted(Box<Completion>),
    NeedsGrammar(Box<(CompletionRequest, Intake)>),
}

/// Reads, parses and submits a request, off the threads that write streams. A refusal is recorded.
/// `parse` also gives what the reply will need.
async fn submit_request<R: Send + 'static>(
    endpoint: Endpoint,
    state: Arc<AppState>,
    mut request: Request,
    parse: impl FnOnce(&AppState, &[u8], &mut Intake) -> Result<(CompletionRequest, R), ApiError> + Send + 'static,
) -> Result<(Completion, R), ApiError> {
    let mut head = RequestHead::of(&mut request);
    head.info.operation = Some(endpoint.operation());
    let caller = request.extensions_mut().remove().expect("the key's check has run");
    let (mut intake, _connected) = Intake::begin(&state, head, caller);
    let upload_started = Instant::now();
    let body = intake.memory.read_body(request.into_body()).await;
    intake.info.upload = upload_started.elapsed();
    let body = body.inspect_err(|error| intake.refuse(error))?;
    let body_bytes = body.len();
    let permit = state.memory.parsing_permit(body_bytes).await;
    let shared = Arc::clone(&state);
    let parsed = run_blocking(move || {
        let _permit = permit;
        let parsed = intake.check_client().and_then(|()| parse(&shared, &body, &mut intake));
        let (request, reply) = parsed.inspect_err(|error| intake.refuse(error))?;
        drop(body);
        intake.memory.shrink(body_bytes);
        if request.needs_grammar() {
            let charged = intake.memory.grow(completion::parsed_bytes(&request)).map_err(ApiError::from);
            charged.inspect_err(|error| intake.refuse(error))?;
            return Ok((Parsed::NeedsGrammar(Box::new((request, intake))), reply));
        }
        submit(&shared, request, None, intake).map(|completion| (Parsed::Submitted(Box::new(completion)), reply))
    });
    match parsed.await?? {
        (Parsed::Submitted(completion), reply) => Ok((*completion, reply)),
        (Parsed::NeedsGrammar(parsed), reply) => {
            let (request, mut intake) = *parsed;
            // No blocking thread waits for the compile, so a queue of grammars holds up no other request.
            let compile_started = Instant::now();
            let compiled = completion::compile(&state, request).await;
            intake.info.grammar_compile = compile_started.elapsed();
            let (request, grammar) = compiled.inspect_err(|error| intake.refuse(error))?;
            let permit = state.memory.parsing_permit(body_bytes).await;
            let submitted = run_blocking(move || {
                let _permit = permit;
                intake.memory.shrink(completion::parsed_bytes(&request));
                submit(&state, request, grammar, intake)
            });
            Ok((submitted.await??, reply))
        }
    }
}

/// Applies what the caller's key allows to the request, and notes the request for its record. Returns the reply's id,
/// which starts with `prefix` unless the client chose it.
fn identify(
    request: &mut CompletionRequest,
    prefix: &str,
    stream: bool,
    intake: &mut Intake,
) -> Result<String, ApiError> {
    if let Some(id) = &request.id {
        intake.set_response_id(id);
    }
    intake.set_tier(request.tier)?;
    request.priority = intake.caller.priority(request.priority);
    request.cache_salt = intake.caller.cache_salt(request.cache_salt.as_deref());
    intake.info.is_streamed = stream;
    Ok(intake.info.response_id.get_or_insert_with(|| random_id(prefix)).clone())
}

fn submit(
    state: &AppState,
    request: CompletionRequest,
    grammar: Option<Grammar>,
    mut intake: Intake,
) -> Result<Completion, ApiError> {
    completion::submit(state, request, grammar, &mut intake).inspect_err(|error| intake.refuse(error))
}

async fn no_route(status: StatusCode, method: Method, OriginalUri(uri): OriginalUri) -> ApiError {
    let routes = "POST /v1/completions, POST /v1/chat/completions, POST /v1/responses and GET /v1/models";
    ApiError::new(status, format!("{method} {} is not supported; {routes} are", uri.path()))
}

fn model_card(state: &AppState, created: u64) -> Value {
    json!({
        "id": state.config.model_name,
        "object": "model",
        "created": created,
        "owned_by": "stepwatch",
        "root": state.config.model_root,
        "max_model_len": state.engine.info().map(|info| info.max_model_len()),
    })
}
