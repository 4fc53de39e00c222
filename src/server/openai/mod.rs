//! OpenAI's dialect, under `/v1`. [`request`] reads a body into a completion request, [`response`]
//! writes its deltas in the shapes of [`schema`], and [`reply`] sends them.

mod document;
mod endpoint;
mod fields;
mod messages;
mod prompts;
mod reply;
mod request;
mod response;
mod schema;
#[cfg(test)]
mod tests;
mod unsupported;

use std::sync::Arc;

use axum::extract::{OriginalUri, Path, Request, State};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};

use self::endpoint::Endpoint;
use self::reply::Reply;
use self::response::ResponseBuilder;
use self::schema::{ModelCard, ModelList, unix_time};
use super::arrival::Arrival;
use super::blocking::run_blocking;
use super::error::ApiError;
use super::intake::Intake;
use super::state::AppState;
use super::{body, completion};

pub(super) fn routes(state: Arc<AppState>) -> Router {
    let started = unix_time();
    let models = move |State(state): State<Arc<AppState>>| async move {
        Json(ModelList { object: "list", data: [model_card(&state, started)] }).into_response()
    };
    let model = move |State(state): State<Arc<AppState>>, Path(name): Path<String>| async move {
        state.check_model(&name).map(|()| Json(model_card(&state, started)).into_response())
    };
    Router::new()
        .route("/completions", post(|State(state), request| complete(Endpoint::Completions, state, request)))
        .route("/chat/completions", post(|State(state), request| complete(Endpoint::Chat, state, request)))
        .route("/models", get(models))
        .route("/models/{*name}", get(model))
        .method_not_allowed_fallback(|method, uri| no_route(StatusCode::METHOD_NOT_ALLOWED, method, uri))
        .fallback(|method, uri| no_route(StatusCode::NOT_FOUND, method, uri))
        .with_state(state)
}

/// A client that goes away drops this future or the stream that it returns, which cancels its generations.
async fn complete(endpoint: Endpoint, state: Arc<AppState>, mut request: Request) -> Result<Response, ApiError> {
    let mut arrival = Arrival::of(&mut request);
    arrival.info.operation = Some(endpoint.operation());
    let mut intake = Intake::begin(state.engine.monitor(), arrival, request.extensions().get().copied());
    let body = body::read(request.into_body()).await;
    let start = move || start(&state, endpoint, body, &mut intake).inspect_err(|error| intake.refuse(error));
    run_blocking(start).await??.send().await
}

fn start(
    state: &AppState,
    endpoint: Endpoint,
    body: Result<Vec<u8>, ApiError>,
    intake: &mut Intake,
) -> Result<Reply, ApiError> {
    let (tokenizer, _) = state.loaded()?;
    let (request, options) = body.and_then(|body| request::parse(endpoint, &body, tokenizer.default_sampling()))?;
    intake.ask_for(request.tier);
    let builder = ResponseBuilder::new(endpoint, options, &state.config.model_name, tokenizer);
    intake.info.response_id = Some(builder.id().to_owned());
    intake.info.is_streamed = options.stream;
    let completion = completion::submit(state, request, intake)?;
    Ok(Reply { options, builder, completion })
}

async fn no_route(status: StatusCode, method: Method, OriginalUri(uri): OriginalUri) -> ApiError {
    let routes = "POST /v1/completions, POST /v1/chat/completions and GET /v1/models";
    ApiError::new(status, format!("{method} {} is not supported; {routes} are", uri.path()))
}

fn model_card(state: &AppState, created: u64) -> ModelCard<'_> {
    ModelCard {
        id: &state.config.model_name,
        object: "model",
        created,
        owned_by: "stepwatch",
        root: &state.config.model_root,
        max_model_len: state.engine.info().map(|info| info.max_context),
    }
}
