//! `everyarch bench serve` and `bench compare`, run as a user runs them: against everyarch, and against a
//! stand-in for other servers.

mod compare;
mod complaints;
mod datasets;
mod failures;
mod figures;
mod mock;
mod page;
mod run;
mod saving;
#[allow(dead_code, reason = "the HTTP tests use the rest")]
#[path = "../http/scripted_model.rs"]
mod scripted_model;
#[allow(dead_code, reason = "the HTTP tests use the rest")]
#[path = "../http/server.rs"]
mod server;
