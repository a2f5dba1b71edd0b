//! The names under which entries are cached.

use everyarch_backend_api::{BLOCK_TOKENS, CacheKind, TokenId};
use sha2::{Digest, Sha256};

/// SHA-256 of a block's tokens and of the name of the block before it. So it stands for the whole
/// prefix, and no prompt can be crafted to receive another's keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct BlockHash([u8; 32]);

/// The name of an entry in the prefix cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    /// Of the block that it ends with.
    hash: BlockHash,
    cache: u8,
    long_rope: bool,
}

/// The names of a request's first blocks.
#[derive(Clone, Copy, Default)]
pub(crate) struct Prefix<'a> {
    hashes: &'a [BlockHash],
    /// LongRoPE gives the same tokens other keys and values.
    long_rope: bool,
}

impl Prefix<'_> {
    /// In blocks.
    pub(crate) fn len(self) -> usize {
        self.hashes.len()
    }

    /// No more than its first `blocks`.
    pub(crate) fn first(self, blocks: usize) -> Self {
        Self { hashes: &self.hashes[..blocks.min(self.len())], ..self }
    }

    /// Whether the two are the same up to the end of a block.
    pub(crate) fn shares_block(self, other: Prefix<'_>, block: usize) -> bool {
        self.long_rope == other.long_rope
            && self.hashes.get(block).is_some_and(|hash| other.hashes.get(block) == Some(hash))
    }

    /// How many blocks the two have in common.
    pub(crate) fn common(self, other: Prefix<'_>) -> usize {
        let bits = (0..usize::BITS - self.len().leading_zeros()).rev().map(|bit| 1 << bit);
        bits.fold(
            0,
            |blocks, bit| if self.shares_block(other, blocks + bit - 1) { blocks + bit } else { blocks },
        )
    }

    pub(super) fn key(self, kind: CacheKind, block: usize) -> Key {
        Key { hash: self.hashes[block], cache: super::kind_index(kind) as u8, long_rope: self.long_rope }
    }
}

/// The names of a request's full blocks, as far as they have been needed.
#[derive(Clone, Debug)]
pub(crate) struct Chain {
    /// The salt's hash, and then one for each block.
    links: Vec<BlockHash>,
}

impl Chain {
    pub(crate) fn new(salt: Option<&str>, prompt: &[TokenId]) -> Self {
        // Hashed twice, so that no salt has the length of a block's input and can pose as one.
        let root = salt.map_or([0; 32], |salt| Sha256::digest(Sha256::digest(salt)).into());
        let mut chain = Self { links: vec![BlockHash(root)] };
        chain.extend(prompt);
        chain
    }

    /// Names the full blocks of `tokens`.
    pub(crate) fn extend(&mut self, tokens: &[TokenId]) {
        let named = self.blocks().len();
        for block in tokens.chunks_exact(BLOCK_TOKENS).skip(named) {
            let before = self.links[self.links.len() - 1];
            let hash = Sha256::new_with_prefix(before.0).chain_update(bytemuck::cast_slice::<_, u8>(block));
            self.links.push(BlockHash(hash.finalize().into()));
        }
    }

    pub(crate) fn prefix(&self, long_rope: bool) -> Prefix<'_> {
        Prefix { hashes: self.blocks(), long_rope }
    }

    fn blocks(&self) -> &[BlockHash] {
        &self.links[1..]
    }

    /// Makes room for this many blocks in all.
    pub(crate) fn reserve(&mut self, blocks: usize) {
        self.links.reserve_exact(blocks.saturating_sub(self.blocks().len()));
    }
}
