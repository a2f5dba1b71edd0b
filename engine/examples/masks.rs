//! Times compiling a grammar and making each of its masks, with a model's tokenizer.
//!
//! ```sh
//! cargo run --release -p everyarch-engine --example masks -- HuggingFaceTB/SmolLM2-135M-Instruct
//! ```

use std::error::Error;
use std::time::Instant;

use everyarch_engine::text::{Constraint, GrammarCompiler, Thinking, Tool, ToolFormat};
use everyarch_engine::{Checkpoint, CheckpointOptions};
use serde_json::json;

const REPLIES: usize = 20;

/// Each constraint, with a reply that meets it.
fn cases() -> [(&'static str, Constraint, String); 4] {
    let person = json!({"name": "Ada Lovelace", "born": "1815-12-10", "age": 36,
                        "notes": ["She wrote the first program", "for a machine that was never built."]});
    let schema = json!({"type": "object", "required": ["name", "born", "age", "notes"], "properties": {
        "name": {"type": "string", "maxLength": 40},
        "born": {"type": "string", "format": "date"},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
        "notes": {"type": "array", "items": {"type": "string"}},
    }});
    let tools =
        (0..32).map(|n| Tool { name: format!("tool_{n}"), parameters: Some(schema.clone()), strict: true });
    let calls = Constraint::ToolCalls { format: ToolFormat::Llama3, tools: tools.collect(), parallel: false };
    [
        ("any JSON object", Constraint::JsonObject, format!("{person:#}")),
        ("schema", Constraint::JsonSchema(schema), format!("{person:#}")),
        ("32 tools", calls, format!(r#"{{"name": "tool_7", "parameters": {person}}}"#)),
        ("regex", Constraint::Regex(r"[a-z.]+@[a-z]+\.(com|org)".into()), "ada.lovelace@example.org".into()),
    ]
}

fn main() -> Result<(), Box<dyn Error>> {
    let name = std::env::args().nth(1).ok_or("give a model's folder or hub name")?;
    let checkpoint = Checkpoint::open(&name, &CheckpointOptions::default())?;
    let tokenizer = checkpoint.tokenizer()?.ok_or("the model has no tokenizer")?;
    let size = checkpoint.config().vocab_size;
    let compiler = GrammarCompiler::new(&tokenizer, size, &checkpoint.generation().end_tokens);
    let start = Instant::now();
    compiler.compile(&Constraint::Regex("a".into()), Thinking::Off)?;
    println!("tables for {size} tokens: {:.0?}", start.elapsed());

    let mut mask = vec![0; size.div_ceil(32)];
    for (name, constraint, reply) in cases() {
        let (tokens, start) = (tokenizer.encode(&reply, false)?, Instant::now());
        let grammar = compiler.compile(&constraint, Thinking::Off)?;
        let (compiling, mut times) = (start.elapsed(), Vec::new());
        for _ in 0..REPLIES {
            let mut matcher = grammar.matcher();
            for previous in [None].into_iter().chain(tokens.iter().copied().map(Some)) {
                let start = Instant::now();
                matcher.next_mask(previous, &mut mask)?;
                times.push(start.elapsed());
            }
        }
        times.sort_unstable();
        let [median, high] = [50, 99].map(|percent| times[times.len() * percent / 100]);
        println!("{name}: compiled in {compiling:.1?}; a mask takes {median:.0?}, and {high:.0?} at p99");
    }
    Ok(())
}
