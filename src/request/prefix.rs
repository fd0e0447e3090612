//! Hashes of a prompt's start, which show how much of it another prompt shares without keeping any
//! text.
//!
//! An engine is faster on a prompt whose start it has cached, so routing wants to know which worker
//! has seen that start. The prompt is cut into blocks, and each block's hash covers everything up
//! to its end. Two prompts with the same hash therefore agree up to that point.
//!
//! The first blocks are 256 bytes long. A later block is a tenth as long as all the text before it,
//! so the number of hashes grows only with the logarithm of the length: 12 KB makes 26 blocks and a
//! megabyte 73. A shared start is underestimated by at most one block. For example, two prompts
//! that share 1,000 bytes share three blocks, which count as 768 bytes, or 192 tokens.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The length of the first blocks, in bytes. Shorter blocks would find shorter shared starts, at
/// the price of more hashes to keep for each request.
const MIN_BLOCK_BYTES: usize = 256;
/// A later block is as long as all the text before it divided by this, which bounds the error.
const BLOCK_GROWTH_DIVISOR: usize = 10;
/// The usual rule of thumb for English text. The gateway has no tokenizer.
const BYTES_PER_TOKEN: usize = 4;
/// Any seed but 0, with which prompts are hashed, keeps a name from matching a prompt's block.
const NAME_SEED: u64 = 1;

/// The hashes of a prompt's blocks, in order. It is empty for a prompt shorter than one block.
#[derive(Debug, Clone, Default)]
pub struct Prefix(Option<Arc<[BlockHash]>>);

/// One block of a prompt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BlockHash {
    /// The hash of everything from the start of the prompt to the end of this block.
    pub hash: u64,
    /// The estimated length of this block alone, in tokens.
    pub tokens: u32,
}

impl Prefix {
    /// Hashes a prompt. `parts` are its pieces, in the order in which an engine reads them. The
    /// hashes also depend on where the pieces end. Text after the last whole block is left out.
    pub fn of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut blocks = Vec::new();
        let mut hash = 0;
        // Both are offsets in bytes from the start of the whole prompt.
        let mut block_start = 0;
        let mut position = 0;
        for mut part in parts {
            while !part.is_empty() {
                let block_len = MIN_BLOCK_BYTES.max(block_start / BLOCK_GROWTH_DIVISOR);
                let block_end = block_start + block_len;
                let (piece, rest) = part.split_at(part.len().min(block_end - position));
                hash = xxh3_64_with_seed(piece, hash);
                position += piece.len();
                part = rest;
                if position == block_end {
                    blocks.push(BlockHash {
                        hash,
                        tokens: (block_len / BYTES_PER_TOKEN) as u32,
                    });
                    block_start = block_end;
                }
            }
        }
        if blocks.is_empty() {
            Self(None)
        } else {
            Self(Some(blocks.into()))
        }
    }

    /// Makes a prefix of one block, `tokens` long, for a client that gives only a name for the
    /// start that its prompts share. Nothing shows that two API keys mean the same by a name, so
    /// the hash depends on the `key` too.
    pub fn named(key: &str, name: &str, tokens: u32) -> Self {
        let seed = xxh3_64_with_seed(key.as_bytes(), NAME_SEED);
        let hash = xxh3_64_with_seed(name.as_bytes(), seed);
        Self(Some([BlockHash { hash, tokens }].into()))
    }

    /// Makes the hashes depend on a model's name, since an engine keeps a cache for each model and
    /// adapter. `None` stands for the endpoint's own model.
    pub fn for_model(self, model: Option<&str>) -> Self {
        let (Some(model), Some(blocks)) = (model, &self.0) else {
            return self;
        };
        let rehash = |block: &BlockHash| BlockHash {
            hash: xxh3_64_with_seed(model.as_bytes(), block.hash),
            tokens: block.tokens,
        };
        Self(Some(blocks.iter().map(rehash).collect()))
    }

    /// Returns the blocks, from the start of the prompt on.
    pub fn blocks(&self) -> &[BlockHash] {
        self.0.as_deref().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(128))]

        #[test]
        fn a_shared_start_is_found_to_within_a_block(
            shared in 0..100_000usize,
            own in 0..5_000usize,
        ) {
            let [a, b] = [b'a', b'b'].map(|fill| {
                let mut text: Vec<u8> = (0..shared).map(|at| at as u8).collect();
                text.extend([fill].repeat(own + 1));
                Prefix::of([b"tools", &text[..]])
            });
            let common = a.blocks().iter().zip(b.blocks()).filter(|(a, b)| a == b);
            let found: usize = common
                .map(|(block, _)| block.tokens as usize * BYTES_PER_TOKEN)
                .sum();
            prop_assert!(found <= shared + "tools".len(), "{found} of {shared}");
            prop_assert!(found + MIN_BLOCK_BYTES + shared / 9 >= shared, "{found} of {shared}");
        }
    }
}
