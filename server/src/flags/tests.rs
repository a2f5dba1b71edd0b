//! Every flag of vLLM and SGLang, as `ci/fixtures/peer_interfaces.py` lists them from their sources.

use clap::CommandFactory;
use serde_json::Value;

use super::{Translation, translate};

const MODEL: &str = "./model";

#[test]
fn each_flag_of_the_peers_is_refused_by_name_or_is_taken_as_itself_and_leaves_the_model() {
    let peers: Value = serde_json::from_str(include_str!("../../tests/http/data/peers.json")).unwrap();
    let mut root = crate::Cli::command();
    root.build();
    // These take the model itself, a file, or a list that `serve` checks.
    let apart = ["--model", "--model-path", "--config", "--api-key", "--served-model-name"];
    let (mut wrong, mut taken) = (Vec::new(), 0);
    for (kind, value) in [("switches", None), ("with_values", Some("1"))] {
        let flags = peers["flags"][kind].as_str().unwrap().split(' ');
        for flag in flags.filter(|flag| !apart.contains(flag)) {
            let line = ["everyarch", "serve", flag].into_iter().chain(value).chain([MODEL]);
            let names_it = |text: &str| text.contains(&format!("-{} ", flag.trim_start_matches('-')));
            let is_right = match translate(root.clone(), line.map(Into::into).collect()) {
                Err(error) => {
                    let error = error.to_string();
                    names_it(&error) && !error.contains("needs a value") || error.starts_with("invalid value")
                }
                Ok(Translation { words, notes }) => {
                    taken += 1;
                    let is_kept = |word: &str| word.split('=').next() == Some(flag) || flag == "-tp";
                    let is_itself = match (&notes[..], &words[3..]) {
                        ([note], []) => names_it(note),
                        ([], [word]) => is_kept(word.to_str().unwrap()),
                        _ => false,
                    };
                    words[2] == MODEL && is_itself
                }
            };
            wrong.extend((!is_right).then_some(flag));
        }
    }
    assert!(wrong.is_empty() && taken > 150, "{taken} are taken, and these are wrong: {wrong:?}");
}

#[test]
fn expert_parallelism_is_accepted_with_a_note_of_what_happens_in_its_place() {
    let mut root = crate::Cli::command();
    root.build();
    for flag in ["--enable-expert-parallel", "-ep", "--ep 4", "--ep-size 4", "--expert-parallel-size=4"] {
        let line = format!("everyarch serve {flag} {MODEL}");
        let Translation { words, notes } =
            translate(root.clone(), line.split(' ').map(Into::into).collect()).unwrap();
        assert_eq!(words[2..], [MODEL], "{flag}");
        assert!(
            matches!(&notes[..], [note] if note.contains("a slice of every expert")),
            "{flag}: {notes:?}"
        );
    }
}
