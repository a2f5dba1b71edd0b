//! Finds each tensor that a model wants in the files, and undoes what llama.cpp's converter did to it.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use everyarch_backend_api::{Error, ErrorKind, Result};
use safetensors::Dtype;

use super::Gguf;
use super::config::ROPE_FACTORS;
use super::header::quoted;
use super::listing::Listed;
use super::names::{self, FUSED};
use super::types::{self, Elements};
use crate::checkpoint::block_matrix::BlockMatrix;
use crate::checkpoint::contents::{Contents, Quantised, Rewrite};
use crate::checkpoint::tensor::Tensor;
use crate::checkpoint::{JsonFile, Part, Picks, Recipe, Role};

/// What stands for every expert in the names of a model that is built from its config alone.
const FIRST_EXPERT: &str = ".experts.0.";

/// The tensors that a model wants, by their names in a file that fuses none.
struct Wanted<'a>(BTreeMap<String, (&'a Part, &'a Recipe)>);

/// Where a wanted tensor is.
struct Place<'a> {
    name: &'a str,
    listed: &'a Listed,
    /// Its first row among an expert's, or else among all, and how many those are.
    first: usize,
    rows: usize,
}

impl Gguf {
    /// The tensors under transformers' names. `recipes` are those of one rank, from `config` alone. Unless it
    /// `may_skip` some, the model must use every tensor.
    pub(super) fn contents(&self, config: &JsonFile, recipes: &[Recipe], may_skip: bool) -> Result<Contents> {
        let parts = recipes.iter().flat_map(|recipe| recipe.parts.iter().map(move |part| (part, recipe)));
        let named =
            parts.map(|(part, recipe)| (names::in_file(&part.tensor(), &self.tensors), (part, recipe)));
        let wanted = Wanted(named.collect());
        let (mut contents, mut used) = (Contents::default(), BTreeSet::new());
        // All layers share each list of rows, so that memory does not grow with their number.
        let mut rewrites = BTreeMap::new();
        for (name, &(part, recipe)) in &wanted.0 {
            let place = self.place(name, &wanted)?;
            let experts = match part.module.contains(FIRST_EXPERT) {
                true => config.size("num_experts", config.get("num_local_experts")?, usize::MAX)?,
                false => 1,
            };
            self.check(&place, part, experts)?;
            used.insert(place.name);
            let rewrite = match rewrites
                .entry((name.trim_start_matches("blk.").trim_start_matches(char::is_numeric), part.shape))
            {
                Entry::Occupied(earlier) => earlier.into_mut(),
                Entry::Vacant(first) => first.insert(self.rewrite(part, recipe, config)?),
            };
            for expert in 0..experts {
                let own = |name: &str| name.replacen(FIRST_EXPERT, &format!(".experts.{expert}."), 1);
                let tensor = place.tensor(part, (experts > 1).then_some(expert));
                contents.rewrites.extend(rewrite.clone().map(|rewrite| (own(&part.tensor()), rewrite)));
                match place.listed.kind.elements {
                    Elements::Floats(_) => _ = contents.dense.insert(own(&part.tensor()), tensor),
                    Elements::Blocks(format) => {
                        let matrix =
                            BlockMatrix::interleaved(format, tensor, part.shape[1], move |bytes, out| {
                                types::unpack(format, bytes, out);
                            });
                        contents.quantised.insert(own(&part.module), Quantised::Blocks(Arc::new(matrix)));
                    }
                }
            }
        }
        let is_spare = |name: &str| may_skip || self.is_spare(name);
        match self.tensors.0.keys().find(|name| !used.contains(name.as_str()) && !is_spare(name)) {
            Some(name) => Err(self.mislabelled(format!("has {}, which such a model lacks", quoted(name)))),
            None => Ok(contents),
        }
    }

    fn place(&self, name: &str, wanted: &Wanted<'_>) -> Result<Place<'_>> {
        let rows = |name: &str| wanted.0.get(name).map_or(0, |(part, _)| part.shape[0]);
        if let Some((name, listed)) = self.tensors.0.get_key_value(name) {
            return Ok(Place { name, listed, first: 0, rows: rows(name) });
        }
        let within = FUSED.iter().find_map(|(fused, members)| {
            let index = members.iter().position(|member| name.contains(member))?;
            let sibling = |other: &str| name.replacen(members[index], other, 1);
            let (name, listed) = self.tensors.0.get_key_value(&sibling(fused))?;
            let sum = |members: &[&str]| members.iter().map(|member| rows(&sibling(member))).sum();
            Some(Place { name, listed, first: sum(&members[..index]), rows: sum(members) })
        });
        within.ok_or_else(|| self.mislabelled(format!("has no {name}")))
    }

    fn check(
        &self,
        &Place { name, listed, rows, .. }: &Place<'_>,
        part: &Part,
        experts: usize,
    ) -> Result<()> {
        // Tools drop dimensions of one.
        let squeezed = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        let (own, shape) = (squeezed(&listed.shape), squeezed(&[experts, rows, part.shape[1]]));
        if own != shape {
            return Err(self.mislabelled(format!("has {name} with the shape {own:?} in place of {shape:?}")));
        }
        let columns = if part.role == Role::Matrix { part.shape[1] } else { 1 };
        if !columns.is_multiple_of(listed.kind.columns) {
            return Err(self.mislabelled(format!("has {name} in {}, not in floats", listed.kind.name)));
        }
        Ok(())
    }

    /// Whether a sound file may have this tensor, though no program reads it.
    fn is_spare(&self, name: &str) -> bool {
        let Some((layer, rest)) = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) else {
            return ROPE_FACTORS.contains(&name);
        };
        let count = |key| self.config.get(key).and_then(serde_json::Value::as_u64).unwrap_or(0);
        let (layer, layers) = (layer.parse().unwrap_or(u64::MAX), count("num_hidden_layers"));
        let shares_cache = (layers.saturating_sub(count("num_kv_shared_layers"))..layers).contains(&layer);
        let is_for_cache = ["attn_k.weight", "attn_v.weight", "attn_k_norm.weight"].contains(&rest);
        let is_draft_head = (layers..self.blocks).contains(&layer);
        is_draft_head || (shares_cache && is_for_cache)
    }

    fn mislabelled(&self, what: String) -> Error {
        let (path, architecture) = (self.path.display(), self.architecture.name);
        Error::new(
            ErrorKind::Weights,
            format!("{path} does not fit its metadata as a {architecture} model: it {what}"),
        )
        .help("download it again, or convert the model again with llama.cpp's convert_hf_to_gguf.py")
    }

    fn rewrite(&self, part: &Part, recipe: &Recipe, config: &JsonFile) -> Result<Option<Rewrite>> {
        let mut rewrite = Rewrite::default();
        let [rows, columns] = part.shape;
        let size = |key| config.size(key, None, usize::MAX);
        if recipe.offset != 0.0 {
            rewrite.restore = Some(|gain| gain - 1.0);
        } else if self.architecture.is_interleaved
            && [".q_proj", ".k_proj"].iter().any(|end| part.module.ends_with(end))
        {
            let head = size("head_dim")?;
            rewrite.rows = Some(transposed(rows, [2, head / 2], 1, 0));
        } else if let Some((_, module)) =
            part.module.split_once(".linear_attn.").filter(|(_, it)| *it != "norm")
        {
            // The converter lists the first value head of every key head, then the second of each, and so on.
            let (keys, values) = (size("linear_num_key_heads")?, size("linear_num_value_heads")?);
            let is_per_head = ["in_proj_a", "in_proj_b", "A_log", "dt_bias"].contains(&module);
            let unit = if is_per_head { 1 } else { size("linear_value_head_dim")? };
            let order =
                |length: usize| Some(transposed(length, [keys, values / keys], unit, length - values * unit));
            match module {
                "out_proj" => rewrite.columns = order(columns),
                _ => rewrite.rows = order(rows),
            }
            if module == "A_log" {
                rewrite.restore = Some(|rate| (-rate).ln());
            }
        } else {
            return Ok(None);
        }
        Ok(Some(rewrite))
    }
}

/// Where each of `length` rows went when, from row `start` on, every grid of `[outer, inner]` runs of `unit` rows
/// was transposed.
fn transposed(length: usize, [outer, inner]: [usize; 2], unit: usize, start: usize) -> Picks {
    let moved = (0..length - start).map(|row| {
        let (grid, run) = (row / unit / (outer * inner), row / unit % (outer * inner));
        start + (grid * outer * inner + run % inner * outer + run / inner) * unit + row % unit
    });
    Picks::listed((0..start).chain(moved).map(|row| row as u32).collect())
}

impl Place<'_> {
    /// The rows of `part`: floats in its shape, or else the bytes of each row.
    fn tensor(&self, part: &Part, expert: Option<usize>) -> Tensor {
        let (Listed { shard, offset, kind, .. }, [rows, columns]) = (self.listed, part.shape);
        let row_bytes = columns / kind.columns * kind.bytes;
        let (dtype, shape) = match kind.elements {
            Elements::Floats(dtype) => (dtype, part.tensor_shape()),
            Elements::Blocks(_) => (Dtype::U8, vec![rows, row_bytes]),
        };
        // Reads are shared by name, so each view needs its own.
        let first = expert.unwrap_or(0) * self.rows + self.first;
        let name = if first == 0 { self.name.into() } else { format!("{} (from row {first})", self.name) };
        Tensor {
            name,
            shard: shard.clone(),
            offset: offset + (first * row_bytes) as u64,
            dtype,
            shape,
            strides: None,
        }
    }
}
