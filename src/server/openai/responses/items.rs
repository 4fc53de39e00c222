//! A response's items, and the events that tell of them as they grow.

use serde::Serialize;

use crate::server::openai::schema::random_id;
use crate::text::{ChatText, ToolCall};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Part {
    ReasoningText { text: String },
    OutputText { text: String, annotations: [(); 0], logprobs: [(); 0] },
}

#[derive(Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Kind {
    Reasoning { summary: [(); 0], content: Vec<Part> },
    Message { role: &'static str, content: Vec<Part> },
    FunctionCall { call_id: String, name: String, arguments: String },
}

#[derive(Clone, Serialize)]
pub struct Item {
    id: String,
    #[serde(flatten)]
    kind: Kind,
    status: Status,
}

/// An event about one item. Which fields it has depends on its type.
#[derive(Default, Serialize)]
pub struct ItemEvent {
    output_index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    item_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_index: Option<usize>,
    #[serde(flatten)]
    payload: Option<Payload>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<[(); 0]>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Payload {
    Item(Item),
    Part(Part),
    Delta(String),
    Text(String),
    Arguments(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Voice {
    Reasoning,
    Answer,
}

impl Voice {
    fn part(self, text: String) -> Part {
        match self {
            Self::Reasoning => Part::ReasoningText { text },
            Self::Answer => Part::OutputText { text, annotations: [], logprobs: [] },
        }
    }

    fn kind(self, content: Vec<Part>) -> Kind {
        match self {
            Self::Reasoning => Kind::Reasoning { summary: [], content },
            Self::Answer => Kind::Message { role: "assistant", content },
        }
    }

    fn events(self) -> [&'static str; 2] {
        match self {
            Self::Reasoning => ["response.reasoning_text.delta", "response.reasoning_text.done"],
            Self::Answer => ["response.output_text.delta", "response.output_text.done"],
        }
    }
}

#[derive(Default)]
pub struct Items {
    pub done: Vec<Item>,
    /// The id and the text so far of the item that is being written.
    open: Option<(Voice, String, String)>,
    /// The events that the stream has yet to send, each with its type.
    pub events: Vec<(&'static str, ItemEvent)>,
}

impl Items {
    pub fn add(&mut self, text: ChatText) {
        self.add_text(Voice::Reasoning, text.reasoning);
        self.add_text(Voice::Answer, text.answer);
        text.calls.into_iter().for_each(|call| self.add_call(call));
    }

    /// Even an empty answer gets a message item.
    pub fn finish(&mut self, status: Status) {
        if self.done.is_empty() && self.open.is_none() {
            self.start_text(Voice::Answer);
        }
        self.close_text(status);
    }

    fn add_text(&mut self, voice: Voice, more: String) {
        if more.is_empty() {
            return;
        }
        if self.open.as_ref().is_none_or(|(open, ..)| *open != voice) {
            self.close_text(Status::Completed);
            self.start_text(voice);
        }
        let (_, id, text) = self.open.as_mut().expect("it was started");
        *text += &more;
        let id = id.clone();
        self.tell_of_text(voice.events()[0], voice, &id, Payload::Delta(more));
    }

    fn start_text(&mut self, voice: Voice) {
        let id = random_id(if voice == Voice::Answer { "msg_" } else { "rs_" });
        self.start_item(Item { id: id.clone(), kind: voice.kind(Vec::new()), status: Status::InProgress });
        self.tell_of_text("response.content_part.added", voice, &id, Payload::Part(voice.part(String::new())));
        self.open = Some((voice, id, String::new()));
    }

    fn close_text(&mut self, status: Status) {
        let Some((voice, id, text)) = self.open.take() else { return };
        self.tell_of_text(voice.events()[1], voice, &id, Payload::Text(text.clone()));
        self.tell_of_text("response.content_part.done", voice, &id, Payload::Part(voice.part(text.clone())));
        self.end_item(Item { id, kind: voice.kind(vec![voice.part(text)]), status });
    }

    fn add_call(&mut self, ToolCall { name, arguments, .. }: ToolCall) {
        self.close_text(Status::Completed);
        let id = random_id("fc_");
        let call_id = random_id("call_");
        let item = |arguments: &str, status| {
            let kind = Kind::FunctionCall { call_id: call_id.clone(), name: name.clone(), arguments: arguments.into() };
            Item { id: id.clone(), kind, status }
        };
        self.start_item(item("", Status::InProgress));
        self.tell("response.function_call_arguments.delta", Payload::Delta(arguments.clone())).item_id =
            Some(id.clone());
        let done = self.tell("response.function_call_arguments.done", Payload::Arguments(arguments.clone()));
        done.item_id = Some(id.clone());
        done.name = Some(name.clone());
        self.end_item(item(&arguments, Status::Completed));
    }

    fn start_item(&mut self, item: Item) {
        self.tell("response.output_item.added", Payload::Item(item));
    }

    fn end_item(&mut self, item: Item) {
        self.tell("response.output_item.done", Payload::Item(item.clone()));
        self.done.push(item);
    }

    fn tell_of_text(&mut self, kind: &'static str, voice: Voice, id: &str, payload: Payload) {
        let has_logprobs = voice == Voice::Answer && !matches!(payload, Payload::Part(_));
        let event = self.tell(kind, payload);
        event.item_id = Some(id.into());
        event.content_index = Some(0);
        event.logprobs = has_logprobs.then_some([]);
    }

    fn tell(&mut self, kind: &'static str, payload: Payload) -> &mut ItemEvent {
        let event = ItemEvent { output_index: self.done.len(), payload: Some(payload), ..ItemEvent::default() };
        &mut self.events.push_mut((kind, event)).1
    }
}
