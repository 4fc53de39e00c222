//! The routes inside a user's own axum app, over a backend that recites a given text.

use axum::Router;
use axum::routing::get;
use serde_json::{Value, json};
use stepwatch::backend::{Backend, BackendError, BackendInfo, Probe, RankSetup, Sampled, Step};
use stepwatch::server::{ServerConfig, routes};
use stepwatch::text::{CallFormat, Tokenizer};
use stepwatch::{Engine, EngineConfig};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::client::{CHAT, COMPLETIONS, Client, joined, with};
use crate::process::fixture;

const CALLING_TEMPLATE: &str = "{# tools #}{% for message in messages %}\
    {% if message.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}\
    {{ message.role }}:{{ message.content }}\
    {% for call in message.tool_calls or [] %}{{ call.function.arguments | items | list | length }}{% endfor %};\
    {% endfor %}{% if enable_thinking %}<think>{% endif %}";

struct Reciter {
    script: Vec<u32>,
    recited: usize,
}

impl Backend for Reciter {
    fn info(&self) -> BackendInfo {
        BackendInfo::new(512, 1024)
    }

    fn run(&mut self, step: &Step, _: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        self.recited = if step.rows()[0].is_fresh() { 0 } else { self.recited + 1 };
        Ok(vec![Sampled::new(self.script[self.recited % self.script.len()])])
    }
}

pub struct App {
    site: Client,
    pub llm: Client,
    _runtime: Runtime,
}

impl App {
    /// Each piece is tokenised by itself.
    fn reciting(pieces: &[&str]) -> Self {
        Self::start(Tokenizer::open(fixture("qwen3")).unwrap(), ServerConfig::new("reciter"), pieces)
    }

    /// With a template that takes only one system message and does not show its format of calls, which is Hermes'.
    pub fn calling(pieces: &[&str]) -> Self {
        let template = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(template.path(), CALLING_TEMPLATE).unwrap();
        let mut config = ServerConfig::new("reciter");
        config.tool_call_format = Some(CallFormat::Hermes);
        Self::start(Tokenizer::open_with_template(fixture("qwen3"), template.path()).unwrap(), config, pieces)
    }

    fn start(tokenizer: Tokenizer, server_config: ServerConfig, pieces: &[&str]) -> Self {
        let pieces = pieces.iter().chain(&["<|im_end|>"]);
        let script: Vec<u32> = pieces.flat_map(|piece| tokenizer.encode(piece, 1024).unwrap()).collect();
        let mut config = EngineConfig::default();
        config.max_batch = 1;
        let engine = Engine::start(move |_: &RankSetup| Ok(Reciter { script: script.clone(), recited: 0 }), config);

        let llm = routes(engine.unwrap(), tokenizer, server_config);
        let app = Router::new().route("/", get("home")).fallback("elsewhere").nest("/llm", llm);
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        runtime.spawn(axum::serve(listener, app).into_future());
        Self { site: Client::new(address, ""), llm: Client::new(address, "/llm"), _runtime: runtime }
    }

    /// A completion's text, finish reason and token count, which must be the same when streamed.
    #[track_caller]
    fn complete(&self, options: Value) -> Value {
        let body = with(&json!({"prompt": "a", "max_tokens": 100}), options);
        let whole = self.llm.post(COMPLETIONS, &body).json();
        let chunks = self.llm.stream(COMPLETIONS, &body);
        let choice = &whole["choices"][0];
        let chunks = chunks.collect::<Vec<_>>();
        let result = json!([choice["text"], choice["finish_reason"], whole["usage"]["completion_tokens"]]);
        let finish = &chunks.last().unwrap()["choices"][0]["finish_reason"];
        assert_eq!(json!([joined(&chunks, "/choices/0/text"), finish, chunks.len()]), result);
        result
    }

    /// A chat's reasoning and answer, which must be the same when streamed.
    #[track_caller]
    fn chat(&self, variables: Value) -> Value {
        let body = json!({"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": variables});
        let message = self.llm.post(CHAT, &body).json()["choices"][0]["message"].take();
        let result = json!([message["reasoning_content"].as_str().unwrap_or_default(), message["content"]]);
        let chunks: Vec<Value> = self.llm.stream(CHAT, &body).collect();
        let streamed = ["reasoning", "content"].map(|field| joined(&chunks, &format!("/choices/0/delta/{field}")));
        assert_eq!(json!(streamed), result);
        result
    }
}

#[test]
fn the_routes_mount_beside_the_apps_own() {
    let app = App::reciting(&["H", "i"]);
    assert_eq!(app.complete(json!({})), json!(["Hi", "stop", 3]));
    assert_eq!([app.site.get("/").text, app.site.get("/v1/models").text], ["home", "elsewhere"]);
    assert_eq!(app.llm.get("/health").status, 200);
    app.llm.wait_for_outcomes("stop", 2);
}

#[test]
fn no_part_of_a_stop_string_is_sent() {
    let app = App::reciting(&["x", "E", "N", "y", " the", "E", "N", "D", "z"]);
    assert_eq!(app.complete(json!({"stop": "END"})), json!(["xENy the", "stop", 8]));
    assert_eq!(
        app.complete(json!({"stop": ["never", "heE"]})),
        json!(["xENy t", "stop", 6]),
        "it starts inside a token"
    );
    assert_eq!(app.complete(json!({"stop": "END", "include_stop_str_in_output": true}))[0], "xENy theEND");
    assert_eq!(app.complete(json!({"stop": "END", "max_tokens": 8})), json!(["xENy the", "stop", 8]));
    app.llm.wait_for_outcomes("stop", 8);
}

#[test]
fn a_held_start_of_a_stop_string_is_released_at_the_end() {
    let app = App::reciting(&["x", "E", "N"]);
    assert_eq!(app.complete(json!({"stop": "END", "max_tokens": 3})), json!(["xEN", "length", 3]));
    assert_eq!(app.complete(json!({"stop": "END"})), json!(["xEN", "stop", 4]));
}

#[test]
fn the_most_and_longest_stop_strings_are_found_after_a_near_miss() {
    let stops: Vec<String> = (0..64).map(|index| format!("{}{index:04}", " assistant".repeat(102))).collect();
    let app = App::reciting(&[&" assistant".repeat(105), "0063", "never"]);
    let answer = app.complete(json!({"stop": stops, "max_tokens": 200}));
    assert_eq!(answer[0], " assistant".repeat(3));
    assert_eq!(answer[1], "stop");
}

#[test]
fn characters_that_span_tokens_arrive_whole() {
    let text = "🦀 漢字 👩‍🔬 é\n\ndata: [DONE]\r\n";
    let app = App::reciting(&[text]);
    assert_eq!(app.chat(json!({})), json!(["", text]));
    assert_eq!(app.complete(json!({"stop": "字"}))[0], "🦀 漢");
}

#[test]
fn special_tokens_are_left_out_unless_asked_for() {
    let app = App::reciting(&["x", "<|im_start|>", "y"]);
    assert_eq!(app.complete(json!({"ignore_eos": true, "max_tokens": 5})), json!(["xyx", "length", 5]));
    assert_eq!(app.complete(json!({"skip_special_tokens": false}))[0], "x<|im_start|>y");
}

#[test]
fn reasoning_is_split_from_the_answer_whoever_opens_it() {
    let opened_by_template = App::reciting(&["Let me see.", "</think>", "\n\nFour."]);
    assert_eq!(opened_by_template.chat(json!({"enable_thinking": true})), json!(["Let me see.", "Four."]));
    assert_eq!(opened_by_template.chat(json!({"enable_thinking": false}))[0], "");

    let opened_by_model = App::reciting(&["<think>", "Hm.", "</think>", "Four."]);
    assert_eq!(opened_by_model.chat(json!({})), json!(["Hm.", "Four."]));
    assert_eq!(opened_by_model.complete(json!({}))[0], "<think>Hm.</think>Four.");
}

#[test]
fn a_backend_that_cannot_score_a_prompt_says_so_and_still_echoes_it() {
    let app = App::reciting(&["b"]);
    let echo = json!({"prompt": "a", "echo": true});
    assert_eq!(app.llm.post(COMPLETIONS, &echo).json()["choices"][0]["text"], "ab");
    for (change, param) in [(json!({"logprobs": 0}), "echo"), (json!({"prompt_logprobs": 0}), "prompt_logprobs")] {
        let error = app.llm.post(COMPLETIONS, with(&echo, change)).error(400);
        assert_eq!(error["param"], param);
        assert!(error["message"].as_str().unwrap().contains("\"custom\" cannot score a prompt"), "{error}");
    }
}
