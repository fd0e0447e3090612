//! A prompt's fingerprint: enough to tell how much of its start another prompt shares, and none of its text.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Marks are this many bytes apart at first, and later a tenth of the length so far. So 12 KB get 26 marks and a
/// megabyte 73, and a shared start is underrated by a tenth at most.
const MIN_STRIDE: usize = 256;
const STRIDE_DIVISOR: usize = 10;
const BYTES_PER_TOKEN: usize = 4;

#[derive(Debug, Clone, Default)]
pub struct Prefix(Option<Arc<[BlockHash]>>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BlockHash {
    /// Of everything from the prompt's start to here.
    pub hash: u64,
    /// Since the mark before.
    pub tokens: u32,
}

impl Prefix {
    /// `parts` are the pieces of the prompt, in the order in which an engine reads them.
    pub fn of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let (mut marks, mut hash, mut marked, mut read) = (Vec::new(), 0, 0, 0);
        for mut part in parts {
            while !part.is_empty() {
                let stride = MIN_STRIDE.max(marked / STRIDE_DIVISOR);
                let (piece, rest) = part.split_at(part.len().min(marked + stride - read));
                (hash, part) = (xxh3_64_with_seed(piece, hash), rest);
                read += piece.len();
                if read == marked + stride {
                    marks.push(BlockHash {
                        hash,
                        tokens: (stride / BYTES_PER_TOKEN) as u32,
                    });
                    marked = read;
                }
            }
        }
        Self((!marks.is_empty()).then(|| marks.into()))
    }

    /// For a client that only names its shared prompt.
    pub fn named(name: &str, tokens: u32) -> Self {
        Self(Some(
            [BlockHash {
                hash: xxh3_64_with_seed(name.as_bytes(), 1),
                tokens,
            }]
            .into(),
        ))
    }

    pub fn marks(&self) -> &[BlockHash] {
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
        fn a_shared_start_is_found_to_within_a_stride(shared in 0..100_000usize, own in 0..5_000usize) {
            let [a, b] = [b'a', b'b'].map(|fill| {
                let text: Vec<u8> = (0..shared).map(|at| at as u8).chain([fill].repeat(own + 1)).collect();
                Prefix::of([b"tools", &text[..]])
            });
            let common = a.marks().iter().zip(b.marks()).filter(|(a, b)| a == b);
            let found = common.map(|(mark, _)| mark.tokens as usize * BYTES_PER_TOKEN).sum::<usize>();
            prop_assert!(found <= shared + 5 && found + MIN_STRIDE + shared / 9 >= shared, "{found} of {shared}");
        }
    }
}
