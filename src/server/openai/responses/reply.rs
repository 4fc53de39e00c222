//! Sending a response as it is generated, or all at once.

use std::time::Duration;

use axum::response::Response;
use axum::response::sse::Event;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, timeout_at};

use super::items::{Item, Items, Status};
use super::request::Context;
use crate::server::completion::Completion;
use crate::server::http::{ApiError, run_blocking};
use crate::server::openai::response::event_stream;
use crate::server::openai::schema::unix_time;
use crate::{EngineError, Finish};

/// Codex gives up on a stream that has no event for some minutes, and comments do not count.
const MAX_SILENCE: Duration = Duration::from_secs(10);

#[derive(Serialize)]
struct ResponseBody<'a> {
    id: &'a str,
    object: &'static str,
    created_at: u64,
    status: Status,
    error: Option<Value>,
    incomplete_details: Option<Value>,
    model: &'a str,
    output: &'a [Item],
    store: bool,
    #[serde(flatten)]
    settings: &'a Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

#[derive(Serialize)]
struct Numbered<'a, T> {
    r#type: &'a str,
    sequence_number: u64,
    #[serde(flatten)]
    fields: T,
}

#[derive(Serialize)]
struct Whole<'a> {
    response: ResponseBody<'a>,
}

type Events = Vec<Result<Event, axum::Error>>;

pub struct Reply {
    id: String,
    model: String,
    created_at: u64,
    context: Context,
    completion: Completion,
    items: Items,
    status: Status,
    failure: Option<String>,
    events_sent: u64,
    latest_event: Instant,
}

impl Reply {
    pub fn new(id: String, model: &str, context: Context, completion: Completion) -> Self {
        Self {
            id,
            model: model.into(),
            created_at: unix_time(),
            context,
            completion,
            items: Items::default(),
            status: Status::InProgress,
            failure: None,
            events_sent: 0,
            latest_event: Instant::now(),
        }
    }

    pub async fn send(mut self, is_streamed: bool) -> Result<Response, ApiError> {
        if is_streamed {
            let opening = ["response.created", "response.in_progress"].map(|kind| self.event_of_whole(kind));
            let rest = stream::unfold(self, async |mut reply| Some((stream::iter(reply.next_events().await?), reply)));
            return Ok(event_stream(stream::iter(opening).chain(rest.flatten())));
        }
        while self.status == Status::InProgress {
            self.take_token().await?;
            self.items.events.clear();
        }
        Ok(run_blocking(move || self.completion.memory().json_reply(&self.body())).await??)
    }

    async fn take_token(&mut self) -> Result<(), EngineError> {
        let delta = self.completion.next().await?.ok_or(EngineError::Stopped)?;
        let stored = self.items.done.len();
        self.items.add(delta.text, &self.context.tools);
        if let Some(finish) = delta.finish {
            self.status = if finish == Finish::Length { Status::Incomplete } else { Status::Completed };
            self.items.finish(self.status);
        }
        if let Some(store) = &self.context.store {
            self.items.done[stored..].iter().for_each(|item| store.insert(&item.id, json!(item).to_string()));
        }
        Ok(())
    }

    async fn next_events(&mut self) -> Option<Events> {
        if self.status != Status::InProgress {
            return None;
        }
        let due = self.latest_event + MAX_SILENCE;
        if let Ok(Err(error)) = timeout_at(due, self.take_token()).await {
            self.status = Status::Failed;
            self.failure = Some(error.to_string());
        }
        let of_items = std::mem::take(&mut self.items.events).into_iter();
        let mut events: Events = of_items.map(|(kind, fields)| numbered(kind, self.next_number(), fields)).collect();
        let ending = match self.status {
            Status::InProgress => (events.is_empty() && Instant::now() >= due).then_some("response.in_progress"),
            Status::Completed => Some("response.completed"),
            Status::Incomplete => Some("response.incomplete"),
            Status::Failed => Some("response.failed"),
        };
        events.extend(ending.map(|kind| self.event_of_whole(kind)));
        Some(events)
    }

    fn next_number(&mut self) -> u64 {
        self.latest_event = Instant::now();
        self.events_sent += 1;
        self.events_sent - 1
    }

    fn event_of_whole(&mut self, kind: &str) -> Result<Event, axum::Error> {
        numbered(kind, self.next_number(), Whole { response: self.body() })
    }

    fn body(&self) -> ResponseBody<'_> {
        let counts = self.completion.counts();
        let usage = json!({
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.output,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.output,
        });
        ResponseBody {
            id: &self.id,
            object: "response",
            created_at: self.created_at,
            status: self.status,
            error: self.failure.as_deref().map(|message| json!({"code": "server_error", "message": message})),
            incomplete_details: (self.status == Status::Incomplete).then(|| json!({"reason": "max_output_tokens"})),
            model: &self.model,
            output: &self.items.done,
            store: self.context.store.is_some(),
            settings: &self.context.settings,
            usage: (self.status != Status::InProgress).then_some(usage),
        }
    }
}

fn numbered(kind: &str, sequence_number: u64, fields: impl Serialize) -> Result<Event, axum::Error> {
    Event::default().event(kind).json_data(Numbered { r#type: kind, sequence_number, fields })
}
