//! Estimates the most that a request may spend, which is what it holds of its budgets.
//!
//! A request may not show its whole size: the gateway does not see a ticket's body, a body may have
//! no output limit, and one that continues a stored response has that conversation as a further
//! prompt. What the key's largest recent request has spent then stands in for the unknown part.

use crate::{
    dialect::{
        media, output_bound::output_bound, public_api::is_embedding, responses, unit_work::Unit,
    },
    gateway::endpoints::Endpoint,
    json::Object,
    protocol::{budget::Spend, usage::TokenPrices},
    request::{RequestInfo, body::RequestBody},
};

/// How many times its estimate a prompt's tokens can be. The estimate takes four bytes for a token,
/// and no tokenizer makes more than one token of a byte.
const PROMPT_MARGIN: u64 = 4;
/// The tokens that are held for a prompt that is not seen, until one of the key's requests has ended.
const UNSEEN_PROMPT: u64 = 4096;
/// The prompt tokens that a hosted API may bill for one image or other piece of media. Its size says
/// nothing about that, and some small models bill a large image as nearly this many.
const HOSTED_TOKENS_PER_MEDIA: u64 = 50_000;
/// The output that is held for a request that sets no limit, unless its key's answers have been
/// longer.
const OUTPUT_WITHOUT_LIMIT: u32 = 4096;
/// The most output that is held for one sequence, so that an absurd limit does not hold a whole
/// team's budget.
const MAX_HELD_OUTPUT: u32 = 131_072;

/// What a request shows of its size.
#[derive(Debug, Clone, Copy)]
pub struct RequestSize {
    prompt_tokens: u64,
    /// The output of all its sequences, which is a guess without `has_output_limit`.
    output_tokens: u64,
    has_output_limit: bool,
    is_ticket: bool,
    continues_stored_response: bool,
}

impl RequestSize {
    /// Measures a request. `body` is that of a proxied one.
    pub fn of(request: &RequestInfo, body: Option<&RequestBody>) -> Self {
        let is_ticket = body.is_none();
        // The cost of work that generates no text is its units, which the reply may yet correct.
        let body = body
            .and_then(RequestBody::json)
            .filter(|_| Unit::of_route(&request.route).is_none());
        let limit = match body {
            Some(_) if is_embedding(&request.route) => Some(0),
            Some(body) => output_bound(&request.route, body),
            None => None,
        };
        let assumed = body.map_or(request.cost, |_| OUTPUT_WITHOUT_LIMIT);
        let per_sequence = limit.unwrap_or(assumed).min(MAX_HELD_OUTPUT);
        let stored_id = body.and_then(|body| responses::needed_id(&request.route, body).ok()?);
        Self {
            prompt_tokens: u64::from(request.prompt_tokens) * PROMPT_MARGIN,
            output_tokens: u64::from(per_sequence) * u64::from(request.sequences),
            has_output_limit: limit.is_some(),
            is_ticket,
            continues_stored_response: stored_id.is_some(),
        }
    }

    /// Returns the most that a hosted API may charge for what a request shows of itself, in dollars.
    pub fn hosted_price(
        request: &RequestInfo,
        body: Option<&RequestBody>,
        prices: TokenPrices,
    ) -> f64 {
        let size = Self::of(request, body);
        let fields = body
            .and_then(RequestBody::json)
            .into_iter()
            .flat_map(Object::fields);
        let media: u64 = fields
            .map(|(name, json)| media::find(name, json).count)
            .sum();
        let mut prompt_tokens = size.prompt_tokens + media * HOSTED_TOKENS_PER_MEDIA;
        if size.continues_stored_response {
            prompt_tokens += UNSEEN_PROMPT;
        }
        prices.of(prompt_tokens, size.output_tokens)
    }

    /// Returns the most that the request may spend at `endpoint`. `largest_request` is what its key's
    /// largest recent request has spent.
    pub fn max_spend(self, endpoint: &Endpoint, largest_request: Spend) -> Spend {
        let is_first_request = largest_request.tokens == 0;
        let unseen_prompt =
            if is_first_request && (self.is_ticket || self.continues_stored_response) {
                UNSEEN_PROMPT
            } else if self.continues_stored_response {
                largest_request.tokens
            } else {
                0
            };
        let prompt_tokens = self.prompt_tokens.saturating_add(unseen_prompt);
        let spend = endpoint.max_spend(prompt_tokens, self.output_tokens);
        if self.has_output_limit {
            return spend;
        }
        Spend {
            tokens: spend.tokens.max(largest_request.tokens),
            dollars: spend.dollars.max(largest_request.dollars),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::request::body::BodyType;
    use crate::{
        gateway::testing::{Components, config_with},
        protocol::ids::TicketId,
        request::Flow,
    };

    #[test]
    fn each_image_is_priced_however_short_its_url() {
        let request = RequestInfo {
            route: "/v1/chat/completions".into(),
            ..RequestInfo::new(TicketId(1), "app".into(), "gateway".into(), Flow::Proxy, 7)
        };
        let image = json!({"type": "image_url", "image_url": {"url": "a"}});
        let body = json!({"max_tokens": 1, "messages": [{"content": [image, image]}]});
        let body = BodyType::Json.parse(body.to_string().into()).unwrap();
        let prices = TokenPrices {
            input: 10.0,
            output: 0.0,
        };
        assert_eq!(
            RequestSize::hosted_price(&request, Some(&body), prices),
            1.0
        );
    }

    #[test]
    fn what_a_request_does_not_show_is_taken_from_its_keys_largest() {
        let endpoint = Components::new(config_with(&["chat"])).endpoint();
        let request = RequestInfo {
            route: "/v1/responses".into(),
            prompt_tokens: 5,
            ..RequestInfo::new(TicketId(1), "app".into(), "gateway".into(), Flow::Proxy, 7)
        };
        let limited = json!({"max_output_tokens": 16});
        let continued = json!({"max_output_tokens": 16, "previous_response_id": "resp_1"});
        for (body, largest_tokens, held_tokens) in [
            (Some(&limited), 100_000, 20 + 16),
            (Some(&continued), 100_000, 100_000 + 20 + 16),
            (Some(&continued), 0, 4096 + 20 + 16),
            (Some(&json!({})), 100, 20 + 4096),
            (Some(&json!({})), 100_000, 100_000),
            (None, 0, 4096 + 20 + 7),
            (None, 100, 100),
        ] {
            let object = body.map(|body| BodyType::Json.parse(body.to_string().into()).unwrap());
            let largest_request = Spend {
                tokens: largest_tokens,
                dollars: 0.0,
            };
            let size = RequestSize::of(&request, object.as_ref());
            let held = size.max_spend(&endpoint, largest_request);
            assert_eq!(held.tokens, held_tokens, "{body:?}");
        }
    }
}
