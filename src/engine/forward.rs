//! Takes a request in at the driver: checks it, and plans what to send to the engine.

use std::sync::Arc;

use super::{
    AuthorizedRequest, EngineDriver, Reply, runner::RequestRunner, slot_guard::is_unsupported,
};
use crate::{
    dialect::{
        EngineIdentity,
        auxiliary::is_auxiliary,
        naming::Naming,
        plan::{EndpointRules, EngineRequest, PlanError},
        public_api, responses,
    },
    http::{request::Caller, server::no_such_route},
    json::Object,
    protocol::{
        control::Outcome,
        error::ApiError,
        models::{MAX_MODEL_NAME, RouteAndModel},
    },
    request::{Flow, RequestInfo, body::RequestBody},
    slots::{JournalEntry, RequestEnd},
};

impl EngineDriver {
    /// Runs a request on the engine, and returns the reply for the client. However the request
    /// ends, a ticket that reserves a slot appears as finished in a later report.
    pub async fn forward(
        self: &Arc<Self>,
        mut request: AuthorizedRequest,
        caller: Caller,
    ) -> Result<Reply, ApiError> {
        if request.info.flow == Flow::Ticket
            && let Ok(body) = &mut request.body
            && let Err(refusal) = self.apply_ticket(&request.info, body)
        {
            request.body = Err(refusal);
        }
        request.read_body_facts();
        let AuthorizedRequest { info, body, .. } = request;
        if is_auxiliary(&info.route) && !matches!(body, Ok(RequestBody::Raw(_))) {
            let body = body.map(|body| body.json().cloned().unwrap_or_default());
            // The future is boxed so that other requests' futures stay small.
            return Box::pin(self.forward_auxiliary(&info, body, &caller)).await;
        }
        let (identity, planned) = self.plan(&info, body).inspect_err(|error| {
            let ending = RequestEnd {
                is_unsupported: is_unsupported(error),
                ..Outcome::from(error.cause.class()).into()
            };
            self.record_unadmitted(&info, ending);
        })?;

        let runner = RequestRunner::new(self.clone(), identity, planned, info, caller);
        runner.answer().await
    }

    /// Checks and completes the model that a request with a ticket names. The gateway has done that
    /// for a proxied request.
    fn apply_ticket(&self, info: &RequestInfo, body: &mut RequestBody) -> Result<(), ApiError> {
        let naming = Naming {
            engine: &*self.identity_if_accepting()?,
            endpoint: &self.endpoint,
        };
        naming.apply_ticket(&self.limits().names, info, body)
    }

    /// Describes a request for the journal, as far as that needs no plan.
    pub(super) fn journal_entry(&self, info: &RequestInfo) -> JournalEntry {
        let model = info.model.as_deref();
        let asked = public_api::listed_route(&info.route).map(|route| RouteAndModel {
            route: route.into(),
            model: model
                .filter(|name| *name != &*self.endpoint && name.len() <= MAX_MODEL_NAME)
                .map(Into::into),
        });
        JournalEntry {
            asked,
            ..JournalEntry::of(info)
        }
    }

    /// Returns the tokens of the stored response that a request names, or 0 if there are none that
    /// this driver knows of.
    ///
    /// Refuses a request with a ticket if its key has not made that response. The gateway has
    /// already checked that for a proxied request.
    pub(super) fn check_stored_response(
        &self,
        info: &RequestInfo,
        body: &Object,
    ) -> Result<u32, ApiError> {
        let Some(id) = responses::needed_id(&info.route, body)? else {
            return Ok(0);
        };
        match self.state.lock().responses.get(&info.key, &id) {
            Some(&tokens) => Ok(tokens),
            None if info.flow == Flow::Ticket => Err(responses::not_found(&id)),
            None => Ok(0),
        }
    }

    /// Makes the error for a route that the engine does not have, which names those of its kind.
    pub(super) fn missing_route(&self, identity: &EngineIdentity, route: &str) -> ApiError {
        let mut served = identity
            .backend
            .served_paths(identity.model_or(&self.endpoint));
        served.retain(|path| path != route);
        no_such_route(
            route,
            &format!(
                "this worker serves {}, as far as its engine has them",
                served.join(", ")
            ),
        )
    }

    /// Works out what to send to the engine for a request, or why the request is refused.
    fn plan(
        &self,
        info: &RequestInfo,
        body: Result<RequestBody, ApiError>,
    ) -> Result<(Arc<EngineIdentity>, EngineRequest), ApiError> {
        let identity = self.identity_if_accepting()?;
        let body = body?;
        let earlier_tokens = match body.json() {
            Some(object) => self.check_stored_response(info, object)?,
            None => 0,
        };
        let endpoint = EndpointRules {
            name: &self.endpoint,
            automatic_usage: self.limits().automatic_usage,
        };
        match EngineRequest::plan(&identity, endpoint, info, body) {
            Ok(mut planned) => {
                // The engine puts the earlier turns in front, and may have to read them again.
                planned.prompt_estimate = planned.prompt_estimate.saturating_add(earlier_tokens);
                Ok((identity, planned))
            }
            Err(PlanError::BadBody(error)) => Err(error),
            Err(PlanError::NoSuchRoute) => Err(self.missing_route(&identity, &info.route)),
        }
    }
}
