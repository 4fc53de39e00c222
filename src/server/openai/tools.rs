//! A chat's `tools` and `tool_choice`.

use serde_json::{Value, json};

use super::fields::Fields;
use crate::server::http::ApiError;
use crate::text::{Tool, ToolChoice, ToolUse, is_plain_name};

const MAX_TOOLS: usize = 256;

pub(super) fn read(fields: &mut Fields) -> Result<ToolUse, ApiError> {
    let listed = fields.list("tools", MAX_TOOLS, "tools", Some)?.into_iter().enumerate();
    let offered: Vec<Tool> =
        listed.map(|(index, definition)| tool(format!("tools[{index}]"), definition)).collect::<Result<_, _>>()?;
    let is_parallel = fields.flag("parallel_tool_calls")?.unwrap_or(true);
    let given = fields.take("tool_choice").unwrap_or_else(|| "auto".into());
    let (choice, allowed) = choice(&given).ok_or_else(|| {
        fields.invalid("tool_choice", r#"must be "none", "auto", "required", a named function, or allowed_tools"#)
    })?;

    let named = if let ToolChoice::Named(name) = &choice { Some(name) } else { None };
    if let Some(name) =
        allowed.iter().flatten().chain(named).find(|name| offered.iter().all(|tool| tool.name != **name))
    {
        return Err(fields.invalid("tool_choice", format!("names {name:?}, which is not in tools")));
    }
    let tools = ToolUse { offered: offered.into(), choice, allowed, is_parallel };
    if tools.choice == ToolChoice::Required && tools.callable().next().is_none() {
        return Err(fields.invalid("tool_choice", "requires a call, but there is no tool to call"));
    }
    Ok(if tools.offered.is_empty() { ToolUse::default() } else { tools })
}

fn tool(path: String, definition: Value) -> Result<Tool, ApiError> {
    let mut fields = Fields::nested(path, definition.clone())?;
    if let Some(kind) = fields.string("type")?.filter(|kind| kind != "function") {
        return Err(ApiError::unsupported(&fields.path("type"), &format!("a tool other than a function ({kind:?})")));
    }
    let mut function = fields.object("function")?;
    let name = function.string("name")?.filter(|name| is_plain_name(name));
    let name = name.ok_or_else(|| function.invalid("name", "must be 1 to 128 bytes, with no space, quote, < or >"))?;
    let mut parameters = Value::from(function.object("parameters")?.into_rest());
    if parameters == json!({}) {
        parameters = json!({"properties": {}, "additionalProperties": false});
    }
    parameters["type"] = "object".into();
    Ok(Tool { name, parameters, is_strict: function.flag("strict")?.unwrap_or(false), definition })
}

fn choice(given: &Value) -> Option<(ToolChoice, Option<Vec<String>>)> {
    let mode = |mode: &Value| match mode.as_str()? {
        "none" => Some(ToolChoice::None),
        "auto" => Some(ToolChoice::Auto),
        "required" => Some(ToolChoice::Required),
        _ => None,
    };
    let name = |tool: &Value| Some(tool["function"]["name"].as_str()?.to_owned());
    match given["type"].as_str() {
        Some("allowed_tools") => {
            let allowed = &given["allowed_tools"];
            Some((mode(&allowed["mode"])?, Some(allowed["tools"].as_array()?.iter().map(name).collect::<Option<_>>()?)))
        }
        _ if given.is_object() => Some((ToolChoice::Named(name(given)?), None)),
        _ => Some((mode(given)?, None)),
    }
}
