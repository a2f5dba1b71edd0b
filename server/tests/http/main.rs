//! Drives the real binary as its users do: over loopback HTTP, and from the command line.

mod cached_tokens;
mod chats;
mod command_line;
mod completions;
mod costly_grammars;
mod generate;
mod load;
mod logprobs;
mod operations;
mod peers_fields;
mod refusals;
mod routes;
mod scripted_model;
mod server;
mod stops;
mod streams;
mod structured;
mod terminal_chat;
mod thinking;
mod tools;
