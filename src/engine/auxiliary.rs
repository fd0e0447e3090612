//! Forwards the calls that generate nothing, such as those that count tokens or fetch a stored
//! response.
//!
//! They take no slot, so they never wait behind a long answer, and they teach nothing about the
//! engine's speed or health.

use http::Method;

use super::{EngineDriver, Reply, ReplyBody, passthrough::drop_cors_headers};
use crate::{
    dialect::{EngineError, naming::Naming, ollama, reserved_fields, responses},
    http::request::Caller,
    json::Object,
    protocol::{control::Outcome, error::ApiError},
    request::{Flow, RequestInfo},
};

impl EngineDriver {
    /// Makes an auxiliary call for a client, and returns the whole reply.
    pub(super) async fn forward_auxiliary(
        &self,
        info: &RequestInfo,
        body: Result<Object, ApiError>,
        caller: &Caller,
    ) -> Result<Reply, ApiError> {
        if info.flow == Flow::Proxy {
            return self.fetch_for_client(info, body?, caller).await;
        }
        // A ticket reserves a slot whatever it is used for, and only a report frees that.
        self.record_unadmitted(info, Outcome::Completed);
        let open_call = self.state.lock().auxiliary_calls.open(&info.key)?;
        let reply = self.fetch_for_client(info, body?, caller).await?;
        Ok(reply.holding(open_call))
    }

    /// Checks the call and sends it to the engine. An error reply gets its verdict.
    async fn fetch_for_client(
        &self,
        info: &RequestInfo,
        mut body: Object,
        caller: &Caller,
    ) -> Result<Reply, ApiError> {
        let identity = self.identity_if_accepting()?;
        let route = &*info.route;
        // Another vendor's sidecar takes nothing but POST.
        let can_reach = info.method == Method::POST
            || self.transport().probes_reach_routes()
            || identity.quirks.is_hosted;
        if !identity.backend.has_auxiliary_route(route) || !can_reach {
            return Err(self.missing_route(&identity, route));
        }
        reserved_fields::check(route, &body)?;
        self.check_stored_response(info, &body)?;
        if responses::id_in_path(route).is_none() && route != ollama::TAGS_PATH {
            let naming = Naming {
                engine: &identity,
                endpoint: &self.endpoint,
            };
            if let Some(model) = naming.model_for(info.model.as_deref()) {
                body.set("model", model);
            }
        }

        let max_reply = self.limits().max_body;
        let mut reply = self
            .client
            .fetch(
                info.method.clone(),
                route,
                caller.headers(),
                body.into_pieces(),
                max_reply,
            )
            .await?;
        drop_cors_headers(&mut reply.headers);
        if reply.status.is_success() {
            return Ok(Reply {
                status: reply.status,
                ..Reply::ok(reply.headers, ReplyBody::Complete(reply.body))
            });
        }

        let error = EngineError::from_reply(reply.status, &reply.body);
        if error.is_about_route() {
            return Err(self.missing_route(&identity, route));
        }
        let class = error.class(self.open_requests() == 0);
        if error.is_about_engine_key() {
            return Err(error.to_api_error(class));
        }
        let body = self.client.mask_key_in_body(reply.body);
        Ok(Reply {
            status: error.status_for_client(class),
            headers: reply.headers,
            body: ReplyBody::Complete(body),
            error_class: Some(class),
        })
    }
}
