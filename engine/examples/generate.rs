//! Answers one question on the CPU, printing the answer as it is made.
//!
//! `cargo run --release -p everyarch-engine --example generate -- [QUESTION] [MODEL]`

use std::error::Error;
use std::io::Write;
use std::process::ExitCode;

use everyarch_engine::text::{ChatOptions, ChatTemplate};
use everyarch_engine::{Checkpoint, CheckpointOptions, Engine, EngineOptions};

fn answer(question: &str, model: &str) -> Result<(), Box<dyn Error>> {
    let mut options = CheckpointOptions::default();
    options.progress = true;
    let checkpoint = Checkpoint::open(model, &options)?;
    let tokenizer = checkpoint.tokenizer()?.ok_or("the model has no tokenizer.json")?;
    let template = ChatTemplate::open(checkpoint.folder())?.ok_or("the model has no chat template")?;
    let engine = Engine::start(everyarch_backend_cpu::open()?, &checkpoint, &EngineOptions::default())?;

    let messages = [serde_json::json!({ "role": "user", "content": question })];
    let prompt =
        template.prompt(&messages, &ChatOptions::default(), &tokenizer)?.encode(&tokenizer, false)?;
    let mut decoder = tokenizer.decoder(&[], true);
    let mut request = checkpoint.generation().request(prompt);
    request.temperature = 0.0;
    request.max_tokens = Some(200);

    let (mut out, mut text) = (std::io::stdout(), String::new());
    for update in engine.submit(request)? {
        if let Some(token) = update?.token {
            decoder.push(token, &mut text);
        }
        write!(out, "{}", std::mem::take(&mut text))?;
        out.flush()?;
    }
    decoder.finish(&mut text);
    Ok(writeln!(out, "{text}")?)
}

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1);
    let question = arguments.next().unwrap_or_else(|| "What is the capital of France?".into());
    let model = arguments.next().unwrap_or_else(|| "HuggingFaceTB/SmolLM2-135M-Instruct".into());
    match answer(&question, &model) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
