//! A chat's tools, and whether the model may or must call them.

use std::sync::Arc;

use everyarch_engine::text::{Constraint, Tool, ToolFormat};
use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::grammars::Structure;
use super::sampling::Settings;
use crate::http::Model;
use crate::http::body::Body;
use crate::http::error::{ApiError, at_most, excerpt};

const MAX_TOOLS: usize = 512;

#[derive(Deserialize, ToSchema)]
pub(crate) struct Fields {
    tools: Option<Vec<FunctionTool>>,
    /// `auto` where there are tools.
    tool_choice: Option<ToolChoice>,
    /// If false, a reply has at most one call.
    parallel_tool_calls: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a tool with a function")]
struct FunctionTool {
    function: Function,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a function with a name")]
struct Function {
    #[schema(min_length = 1)]
    name: String,
    /// The JSON schema of the arguments.
    #[schema(value_type = Option<Object>)]
    parameters: Option<Map<String, Value>>,
    /// If true, a keyword of `parameters` that cannot be enforced is refused instead of passed over.
    strict: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = r#"expected "none", "auto", "required", or an object with a function's name"#)]
enum ToolChoice {
    Mode(ToolMode),
    Named(FunctionTool),
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ToolMode {
    None,
    Auto,
    Required,
}

impl Fields {
    /// [`Conversation::read`](super::messages::Conversation::read) has limited their size.
    pub(crate) fn read(body: &Body) -> Result<Self, ApiError> {
        let fields: Self = body.fields()?;
        let tools = fields.tools.as_deref().unwrap_or_default();
        at_most("tools", tools.len(), MAX_TOOLS, "tools")?;
        if let Some(index) = tools.iter().position(|tool| tool.function.name.is_empty()) {
            let param = format!("tools[{index}].function.name");
            return Err(ApiError::invalid(&param, format!("{param} is empty")));
        }
        Ok(fields)
    }

    pub(crate) fn allows_parallel_calls(&self) -> bool {
        self.parallel_tool_calls != Some(false)
    }

    pub(crate) fn forces_a_call(&self) -> bool {
        matches!(self.tool_choice, Some(ToolChoice::Mode(ToolMode::Required) | ToolChoice::Named(_)))
    }

    pub(crate) fn tools(&self) -> Vec<Tool> {
        self.tools.iter().flatten().map(Tool::from).collect()
    }

    /// Puts any call that is forced into `settings`, and gives the format in which calls may come.
    pub(crate) fn apply(
        self,
        model: &Model,
        settings: &mut Settings,
    ) -> Result<Option<ToolFormat>, ApiError> {
        let refuse = |message: &str| Err(ApiError::invalid("tool_choice", message));
        let mut parallel = self.allows_parallel_calls();
        let mut tools = self.tools();
        // A grammar can make any model write this one.
        let format = model.text.tool_format.unwrap_or(ToolFormat::Hermes);
        let mut instead = None;
        match self.tool_choice.unwrap_or(ToolChoice::Mode(ToolMode::Auto)) {
            ToolChoice::Mode(ToolMode::None) => return Ok(None),
            ToolChoice::Mode(ToolMode::Auto) if tools.is_empty() => return Ok(None),
            _ if tools.is_empty() => return refuse("tool_choice forces a call, but tools is empty"),
            ToolChoice::Mode(ToolMode::Auto) if model.text.tool_format.is_none() => {
                return refuse(
                    "this model's chat template shows no known format of tool calls; set tool_choice to \
                     \"required\", \"none\" or a function, or serve the model with --tool-call-parser",
                );
            }
            ToolChoice::Mode(ToolMode::Auto) => match settings.structure.take() {
                Some(answer) => instead = Some(answer),
                None if tools.iter().any(|tool| tool.strict) => {
                    // As in vLLM, the other tools' arguments stay free, whatever their schemas say.
                    for tool in tools.iter_mut().filter(|tool| !tool.strict) {
                        tool.parameters = Some(Value::Object(Map::new()));
                    }
                    let calls = Constraint::TextOrToolCalls { format, tools, parallel };
                    settings.structure = Some(Arc::new(Structure::new("tools", calls)));
                    return Ok(Some(format));
                }
                None => return Ok(Some(format)),
            },
            ToolChoice::Mode(ToolMode::Required) => {}
            ToolChoice::Named(FunctionTool { function: Function { name, .. } }) => {
                tools.retain(|tool| tool.name == name);
                if tools.is_empty() {
                    return refuse(&format!("tool_choice names {:?}, which is not in tools", excerpt(&name)));
                }
                parallel = false;
            }
        }
        let calls = Constraint::ToolCalls { format, tools, parallel };
        settings.structure = Some(Arc::new(match instead {
            Some(answer) => {
                Structure::new(answer.param, Constraint::AnyOf(vec![calls, answer.constraint.clone()]))
            }
            None => Structure::new("tools", calls),
        }));
        Ok(Some(format))
    }
}

impl From<&FunctionTool> for Tool {
    fn from(FunctionTool { function }: &FunctionTool) -> Self {
        let Function { name, parameters, strict } = function;
        Self {
            name: name.clone(),
            parameters: parameters.clone().map(Value::Object),
            strict: *strict == Some(true),
        }
    }
}
