//! Reads the prices by the token that an endpoint or a fallback may have.

use super::scalar::Scalar;
use crate::{
    config::{source::Problem, values},
    protocol::usage::TokenPrices,
};

/// Parses `input_price` and `output_price`. One alone is refused, since forgetting the other would
/// give those tokens away.
pub(super) fn read_token_prices(
    input: &Option<Scalar>,
    output: &Option<Scalar>,
) -> Result<Option<TokenPrices>, Problem> {
    let missing = |key: &str| {
        format!("{key} is missing; set it too, and write {key} = 0 if those tokens are free")
    };
    match (input, output) {
        (None, None) => Ok(None),
        (Some(input), None) => Err(input.problem(missing("output_price"))),
        (None, Some(output)) => Err(output.problem(missing("input_price"))),
        (Some(input), Some(output)) => Ok(Some(TokenPrices {
            input: input.read("input_price", values::token_price)?,
            output: output.read("output_price", values::token_price)?,
        })),
    }
}
