//! Makes sure that the model which a client has asked for is the one that answers.
//!
//! Most routes take the name in `model`, but not all. SGLang wants an adapter as `BASE:NAME`, and
//! its own route, like TGI's and LoRAX's, has another field for it. Each of them answers from the
//! base model, with status 200, if it is asked in any other way.
//!
//! A request with a ticket has not passed the gateway, so its worker also checks the name against
//! what the ticket opens.

use std::borrow::Cow;

use super::{
    identity::EngineIdentity,
    responses::{RESPONSES_PATH, id_in_path},
    unit_work::Unit,
};
use crate::{
    json::Object,
    protocol::{
        backend::Backend,
        error::{ApiError, Cause},
        models::untagged,
        names::ModelNames,
    },
    request::{RequestInfo, body::RequestBody},
    text::excerpt,
};

/// The top-level fields by which a request could select an adapter beside its `model`.
const ADAPTER_FIELDS: [&str; 3] = ["lora_path", "lora", "adapter_id"];
/// The same fields inside the `parameters` of a request to TGI or LoRAX.
const ADAPTER_PARAMETERS: [&str; 2] = ["adapter_id", "merged_adapters"];
/// How much of a client's name for a model an error quotes, in characters.
const MAX_QUOTED_NAME: usize = 60;

/// Names the models of one engine, for the requests to one endpoint.
#[derive(Clone, Copy)]
pub struct Naming<'a> {
    pub engine: &'a EngineIdentity,
    /// The endpoint's own name.
    pub endpoint: &'a str,
}

impl<'a> Naming<'a> {
    /// Returns the engine's name for what a client has asked for. The endpoint's name, or none, means
    /// the engine's usual model. Any other name is the client's choice, such as an adapter's.
    pub fn model_for(self, asked: Option<&'a str>) -> Option<&'a str> {
        let choice = asked.filter(|name| *name != self.endpoint && !self.engine.quirks.is_hosted);
        choice
            .map(|name| self.without_added_tag(name))
            .or(self.engine.model.as_deref())
    }

    /// Takes off a `:latest` that the client has added to a name which the engine lists without it.
    fn without_added_tag(self, name: &'a str) -> &'a str {
        let plain = untagged(name);
        let is_added = plain != name
            && self
                .engine
                .models
                .find(name)
                .is_some_and(|listed| *listed.name == *plain);
        if is_added { plain } else { name }
    }

    /// Makes a JSON body for the engine's `path` select the model that was asked for.
    pub fn select(
        self,
        path: &str,
        asked: Option<&'a str>,
        body: &mut Object,
    ) -> Result<(), ApiError> {
        let Some(model) = self.model_for(asked) else {
            return Ok(());
        };
        let has_model_field = path.starts_with("/v1/")
            || Unit::of_route(path).is_some()
            || self.engine.quirks.loads_on_demand;
        match self.engine.backend {
            _ if has_model_field => body.set("model", self.spell(path, model)?),
            Backend::Sglang if self.sglang_base_of(model)?.is_some() => {
                body.set("lora_path", model);
            }
            Backend::Tgi | Backend::Lorax if self.engine.model.as_deref() != Some(model) => {
                let mut parameters = body.child("parameters")?.unwrap_or_default();
                parameters.set("adapter_id", model);
                body.set_raw("parameters", parameters.into_bytes());
            }
            // These engines have one model, and take an unknown field for a sampling option.
            Backend::VllmLegacy | Backend::DeepSpeedMii | Backend::TensorRtLlm => {
                body.remove("model");
            }
            _ => {}
        }
        Ok(())
    }

    /// Writes a model's name as the engine wants it in the `model` field of `path`.
    pub fn spell(self, path: &str, model: &'a str) -> Result<Cow<'a, str>, ApiError> {
        match self.sglang_base_of(model)? {
            Some(_) if path == RESPONSES_PATH => Err(Cause::InvalidRequest.because(format!(
                "SGLang applies no adapter at {RESPONSES_PATH}; ask for `{model}` at \
                 /v1/chat/completions"
            ))),
            Some(base) => Ok(format!("{base}:{model}").into()),
            None => Ok(model.into()),
        }
    }

    /// Returns the base model, if the engine is SGLang and `model` is one of its adapters. Refuses a
    /// name that an SGLang with adapters does not list, which its base model would answer.
    fn sglang_base_of(self, model: &str) -> Result<Option<&'a str>, ApiError> {
        let engine = self.engine;
        if !engine.quirks.wants_base_of_adapter {
            return Ok(None);
        }
        if let Some(listed) = engine.models.find(model) {
            return Ok(listed.base.as_deref());
        }
        // SGLang itself checks a name of the form `BASE:NAME`.
        if engine.model.as_deref() == Some(model) || model.contains(':') {
            return Ok(None);
        }
        Err(Cause::ModelNotFound.because(format!(
            "this worker does not have the model `{}`; load that adapter into its engine",
            excerpt(model, MAX_QUOTED_NAME)
        )))
    }

    /// Gives the body of a request with a ticket the name that the proxy would have given it, or
    /// refuses a model that the ticket does not open.
    pub fn apply_ticket(
        self,
        names: &ModelNames,
        info: &RequestInfo,
        body: &mut RequestBody,
    ) -> Result<(), ApiError> {
        let ticket = info.ticket_model.as_ref();
        let only_model = ticket.filter(|ticket| ticket.is_only);
        let is_restricted = names.is_strict || only_model.is_some();
        if is_restricted {
            refuse_adapter_fields(body)?;
        }
        let asked = match body.model() {
            Ok(Some(asked)) => asked,
            Ok(None) => {
                if let Some(ticket) = ticket
                    && *ticket.name != *self.endpoint
                    && id_in_path(&info.route).is_none()
                {
                    body.set_model(&ticket.name);
                }
                return Ok(());
            }
            Err(error) if is_restricted => return Err(error),
            Err(_) => return Ok(()),
        };

        let is_listed = self.engine.models.find(&asked).is_some();
        let plain = untagged(&asked);
        let is_tagged_alias = plain != &*asked
            && !is_listed
            && (plain == self.endpoint || names.is_alias(plain, false));
        let is_alias = is_tagged_alias || names.is_alias(&asked, is_listed);
        let name = if is_alias { self.endpoint } else { &*asked };
        let refusal = |opened: String| {
            let asked = excerpt(&asked, MAX_QUOTED_NAME);
            Cause::ModelNotAllowed.because(format!("this ticket opens {opened}, and not `{asked}`"))
        };
        if let Some(ticket) = only_model {
            let resolve = |name| untagged(self.model_for(Some(name)).unwrap_or(name));
            if resolve(name) != resolve(&ticket.name) {
                return Err(refusal(format!("only `{}`", ticket.name)));
            }
        } else if names.is_strict
            && name != self.endpoint
            && !names.has_model(name, is_listed)
            && !names.has_model(plain, is_listed)
        {
            return Err(refusal(format!("only the names of `{}`", self.endpoint)));
        }
        if is_alias {
            body.set_model(self.endpoint);
        }
        Ok(())
    }
}

/// Refuses a body that selects an adapter in some other way than by its `model`.
pub fn refuse_adapter_fields(body: &RequestBody) -> Result<(), ApiError> {
    let Some(object) = body.json() else {
        return Ok(());
    };
    let parameters = object
        .child("parameters")
        .ok()
        .flatten()
        .unwrap_or_default();
    let top_level = ADAPTER_FIELDS.iter().find(|name| object.has(name));
    let nested = ADAPTER_PARAMETERS.iter().find(|name| parameters.has(name));
    match top_level.or(nested) {
        Some(field) => Err(Cause::ModelNotAllowed.because(format!(
            "`{field}` would select another model; name the adapter as `model`"
        ))),
        None => Ok(()),
    }
}
