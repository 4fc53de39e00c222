//! This API's tools as a chat's functions, and the way back from a function's name to the tool.

use std::collections::HashMap;

use serde_json::{Value, json};

/// The one parameter of the function that stands for a custom tool, which takes plain text.
pub const INPUT: &str = "input";

/// A tool as the client knows it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ToolName {
    pub namespace: Option<String>,
    pub name: String,
}

#[derive(Debug, Default)]
pub struct Toolbox {
    /// By the names that a model may call them, each with whether it is a custom one.
    by_function: HashMap<String, (ToolName, bool)>,
    function_names: HashMap<ToolName, String>,
}

impl Toolbox {
    /// Also gives the chat's tools. One in a namespace keeps its own name for the model, unless another has the same.
    pub fn new(tools: &[Value]) -> (Self, Vec<Value>) {
        let mut flat = Vec::new();
        for tool in tools.iter().filter(|tool| !is_dispensable(tool)) {
            match tool["tools"].as_array().filter(|_| tool["type"] == "namespace") {
                Some(members) => flat.extend(members.iter().map(|member| (tool["name"].as_str(), member))),
                None => flat.push((None, tool)),
            }
        }
        let mut uses: HashMap<&str, usize> = HashMap::new();
        flat.iter().filter_map(|(_, tool)| tool["name"].as_str()).for_each(|name| *uses.entry(name).or_default() += 1);

        let mut toolbox = Self::default();
        let mut functions = Vec::new();
        for (namespace, tool) in flat {
            let is_custom = tool["type"] == "custom";
            let mut function = if is_custom { as_function(tool) } else { tool.clone() };
            if let Some(name) = tool["name"].as_str() {
                let qualified = namespace.map(|namespace| format!("{}__{name}", namespace.trim_end_matches('_')));
                let shown = qualified.clone().filter(|_| uses[name] > 1).unwrap_or_else(|| name.to_owned());
                let own = ToolName { namespace: namespace.map(str::to_owned), name: name.to_owned() };
                // An agent's instructions may name the tool with its namespace.
                for alias in qualified.into_iter().chain(namespace.map(|namespace| format!("{namespace}.{name}"))) {
                    toolbox.by_function.entry(alias).or_insert((own.clone(), is_custom));
                }
                function["name"] = shown.as_str().into();
                toolbox.by_function.insert(shown.clone(), (own.clone(), is_custom));
                toolbox.function_names.insert(own, shown);
            }
            functions.push(nested(&function, "function"));
        }
        (toolbox, functions)
    }

    /// The tool that the model means, and whether it is a custom one.
    pub fn tool_of(&self, function: String) -> (ToolName, bool) {
        self.by_function.get(&function).cloned().unwrap_or((ToolName { namespace: None, name: function }, false))
    }

    /// The model's name for the tool that a call or a `tool_choice` names.
    pub fn function_of(&self, item: &Value) -> Value {
        let namespace = item["namespace"].as_str().map(str::to_owned);
        let known =
            item["name"].as_str().and_then(|name| self.function_names.get(&ToolName { namespace, name: name.into() }));
        known.map_or_else(|| item["name"].clone(), |name| name.as_str().into())
    }
}

/// Nests an object's fields under the key `kind`, as the chat API does. The Responses API puts them beside `type`.
pub fn nested(flat: &Value, kind: &str) -> Value {
    let Some(mut fields) = flat.as_object().filter(|_| flat["type"] == kind).cloned() else { return flat.clone() };
    fields.retain(|key, value| key != "type" && !value.is_null());
    json!({"type": kind, kind: fields})
}

/// Codex always offers a search of OpenAI's own index and a search for more tools, and works as well without them.
fn is_dispensable(tool: &Value) -> bool {
    (tool["type"] == "web_search" && tool["external_web_access"] == false)
        || (tool["type"] == "tool_search" && tool["execution"] == "client")
}

/// The model is shown the grammar of the text, if there is one, but is not held to it.
fn as_function(custom: &Value) -> Value {
    let description = match (custom["format"]["syntax"].as_str(), custom["format"]["definition"].as_str()) {
        (Some(syntax), Some(definition)) => {
            format!("The tool's whole input, as plain text in this {syntax} grammar:\n{definition}")
        }
        _ => "The tool's whole input, as plain text.".to_owned(),
    };
    let properties = json!({INPUT: {"type": "string", "description": description}});
    let parameters =
        json!({"type": "object", "properties": properties, "required": [INPUT], "additionalProperties": false});
    json!({"type": "function", "name": custom["name"], "description": custom["description"], "parameters": parameters})
}
