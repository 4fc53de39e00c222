//! Sends a completion's deltas as chunks while they are generated, or as one answer at the end.

use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::{Stream, StreamExt, stream};

use super::logprobs::{ChatLogprobs, PromptLogprobs, TextLogprobs};
use super::request::ReplyOptions;
use super::schema::{
    Call, ChoiceBody, CompletionResponse, CompletionTokensDetails, Endpoint, FinishReason, Function, Message,
    PromptTokensDetails, ResponseChoice, Usage, random_id,
};
use crate::Finish;
use crate::server::completion::{Completion, Delta, TokenCounts};
use crate::server::http::{ApiError, run_blocking};
use crate::text::Tokenizer;

/// A running completion, with what all the chunks of its answer share.
pub(super) struct Reply {
    pub endpoint: Endpoint,
    pub options: ReplyOptions,
    pub id: String,
    pub created: u64,
    pub model: String,
    pub tokenizer: Tokenizer,
    pub completion: Completion,
}

impl Reply {
    pub async fn send(mut self) -> Result<Response, ApiError> {
        if self.options.stream {
            return Ok(event_stream(self.events()));
        }
        let choices = self.completion.collect().await?;
        let write = move || self.completion.memory().json_reply(&self.build(&choices, true));
        Ok(run_blocking(write).await??)
    }

    /// One chunk for each token, even one that adds no text, and none before the first: clients
    /// time the chunks. Nothing is generated here until the client has taken the chunk before.
    fn events(self) -> impl Stream<Item = Result<Event, axum::Error>> {
        let chunks = stream::unfold(Some(self), |reply| async {
            let mut reply = reply?;
            match reply.completion.next().await {
                Ok(Some(delta)) => {
                    reply.completion.release(&delta);
                    Some((reply.chunk(&[delta], reply.options.continuous_usage), Some(reply)))
                }
                Ok(None) => reply.options.include_usage.then(|| (reply.chunk(&[], true), None)),
                Err(error) => Some((Event::default().json_data(ApiError::from(error).body()), None)),
            }
        });
        chunks.chain(stream::iter([Ok(Event::default().data("[DONE]"))]))
    }

    fn chunk(&self, deltas: &[Delta], with_usage: bool) -> Result<Event, axum::Error> {
        Event::default().json_data(self.build(deltas, with_usage))
    }

    fn build<'a>(&'a self, deltas: &'a [Delta], with_usage: bool) -> CompletionResponse<'a> {
        let completion = &self.completion;
        let prompt_ids = |delta: &Delta| {
            (self.options.return_token_ids && delta.is_first).then(|| completion.prompt_of(delta.index))
        };
        let prompt_logprobs = |delta: &Delta| {
            let alternatives = self.options.prompt_logprobs?;
            Some(PromptLogprobs { scores: completion.scores_of(delta.index), alternatives, tokenizer: &self.tokenizer })
        };
        let chat_delta = deltas.first().filter(|_| self.endpoint == Endpoint::Chat);
        CompletionResponse {
            id: &self.id,
            object: match self.endpoint {
                Endpoint::Completions => "text_completion",
                Endpoint::Chat if self.options.stream => "chat.completion.chunk",
                Endpoint::Chat => "chat.completion",
            },
            created: self.created,
            model: &self.model,
            choices: deltas.iter().map(|delta| self.choice(delta, prompt_ids(delta), prompt_logprobs(delta))).collect(),
            usage: with_usage.then(|| usage(completion.counts(), self.endpoint)),
            prompt_token_ids: chat_delta.and_then(prompt_ids),
            prompt_logprobs: chat_delta.and_then(prompt_logprobs),
        }
    }

    fn choice<'a>(
        &'a self,
        delta: &'a Delta,
        prompt_token_ids: Option<&'a [u32]>,
        prompt_logprobs: Option<PromptLogprobs<'a>>,
    ) -> ResponseChoice<'a> {
        let text_logprobs =
            self.options.logprobs.then_some(TextLogprobs { tokens: &delta.tokens, tokenizer: &self.tokenizer });
        let chat_logprobs =
            self.options.logprobs.then_some(ChatLogprobs { tokens: &delta.tokens, tokenizer: &self.tokenizer });
        let output = match self.endpoint {
            Endpoint::Completions => ChoiceBody::Text {
                text: &delta.text.answer,
                logprobs: text_logprobs,
                prompt_token_ids,
                prompt_logprobs,
            },
            Endpoint::Chat if self.options.stream => {
                ChoiceBody::ChatChunk { delta: message(delta, true), logprobs: chat_logprobs }
            }
            Endpoint::Chat => ChoiceBody::Chat { message: message(delta, false), logprobs: chat_logprobs },
        };
        ResponseChoice {
            index: delta.index,
            output,
            finish_reason: finish_reason(delta),
            token_ids: self.options.return_token_ids.then(|| delta.tokens.iter().map(|token| token.id).collect()),
        }
    }
}

fn message(delta: &Delta, is_chunk: bool) -> Message<'_> {
    let calls = delta.text.calls.iter().map(|call| Call {
        index: is_chunk.then_some(call.index),
        id: call.name.as_ref().map(|_| random_id("call_")),
        r#type: call.name.as_ref().map(|_| "function"),
        function: Function { name: call.name.as_deref(), arguments: &call.arguments },
    });
    Message {
        role: delta.is_first.then_some("assistant"),
        content: Some(delta.text.answer.as_str()).filter(|answer| is_chunk || !answer.is_empty() || !delta.has_called),
        refusal: (),
        tool_calls: calls.collect(),
        reasoning: &delta.text.reasoning,
        reasoning_content: &delta.text.reasoning,
    }
}

fn finish_reason(delta: &Delta) -> Option<FinishReason> {
    Some(match delta.finish? {
        Finish::Stop if delta.has_called => FinishReason::ToolCalls,
        Finish::Stop => FinishReason::Stop,
        Finish::Length => FinishReason::Length,
    })
}

fn usage(counts: TokenCounts, endpoint: Endpoint) -> Usage {
    let details = CompletionTokensDetails { reasoning_tokens: counts.reasoning };
    Usage {
        prompt_tokens: counts.prompt,
        completion_tokens: counts.output,
        total_tokens: counts.prompt + counts.output,
        prompt_tokens_details: PromptTokensDetails { cached_tokens: counts.cached },
        completion_tokens_details: (endpoint == Endpoint::Chat).then_some(details),
    }
}

/// An SSE reply. It sends a comment after 15 s of silence, so that a proxy does not cut off a request that is queued.
pub(super) fn event_stream(events: impl Stream<Item = Result<Event, axum::Error>> + Send + 'static) -> Response {
    // nginx would otherwise hold the chunks back.
    ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())).into_response()
}
