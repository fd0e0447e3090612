//! Answers the gateway's questions about the models and context lengths of a pool's workers.

use super::{
    Pool,
    catalog::Absence,
    needs::{Needs, UNKNOWN_CONTEXT},
    slot_request::SlotRequest,
    worker::Worker,
};
use crate::protocol::{
    ids::WorkerId,
    models::{RouteAndModel, untagged},
    status::EngineInfo,
};

impl<W> Pool<W> {
    /// Tells whether a worker lists this model, or did until it left the pool.
    pub fn has_model(&self, model: &str) -> bool {
        self.catalog.is_listed(model) || self.catalog.absence_of(model) == Some(Absence::WorkerLeft)
    }

    /// Tells whether a worker that is in the pool now lists this model.
    pub fn lists_model(&self, model: &str) -> bool {
        self.catalog.is_listed(model)
    }

    /// Lists the names for which [`Self::has_model`] is true, in no particular order.
    pub fn model_names(&self) -> impl Iterator<Item = &str> {
        self.catalog.model_names()
    }

    /// Tells whether the workers have lately unloaded a model, so that none can serve it.
    pub fn has_unloaded(&self, model: &str) -> bool {
        let needs = Needs {
            model: Some(model.into()),
            ..Needs::default()
        };
        self.catalog.absence_of(model) == Some(Absence::Unloaded)
            && self.catalog.able(&needs).in_service().next().is_none()
    }

    /// Tells whether this is an engine's own name for the model that answers under the endpoint's.
    pub fn is_usual_model(&self, model: &str) -> bool {
        let needs = Needs::default();
        self.catalog.able(&needs).classes_from(0).any(|(class, _)| {
            class.abilities.usual_model.as_deref().map(untagged) == Some(untagged(model))
        })
    }

    /// Returns the largest context length that a worker has stated for a model, or for its usual one.
    pub fn largest_context(&self, model: Option<&str>) -> Option<u32> {
        let needs = Needs {
            model: model.map(Into::into),
            ..Needs::default()
        };
        self.catalog.able(&needs).largest_known_context()
    }

    /// Tells whether the pool has workers for a model, and each has stated a context of fewer `tokens`.
    pub fn is_too_long(&self, model: Option<&str>, tokens: u32) -> bool {
        let needs = Needs {
            model: model.map(Into::into),
            ..Needs::default()
        };
        let able = self.catalog.able(&needs);
        let mut holdings = able.classes_from(0).peekable();
        holdings.peek().is_some() && holdings.all(|(_, holding)| holding.context_length < tokens)
    }

    /// Tells whether a request can only run on a larger worker than the pool has. More workers of the
    /// present size would not help it, so it is not counted as load.
    pub fn needs_larger_worker(&self, needs: &Needs) -> bool {
        needs.min_context > 0 && self.is_too_long(needs.model.as_deref(), needs.min_context)
    }

    /// Returns the context length that a worker has stated for the model of a request.
    pub fn context_of(&self, id: &WorkerId, needs: &Needs) -> Option<u32> {
        let holding = self
            .catalog
            .able(needs)
            .admit(self.workers.get(id)?.class)?;
        Some(holding.context_length).filter(|&length| length != UNKNOWN_CONTEXT)
    }

    /// Tells whether a ready worker that a request has not tried could serve it.
    pub fn has_ready_worker_for(&self, request: &SlotRequest) -> bool {
        self.best_ready_worker_among(request, |_| true).is_some()
    }

    /// Tells whether another worker is worth a try, after the worker `id` has answered a request with
    /// 404. The request has to count that worker as tried. Workers that are alike would give the same
    /// answer, so there has to be some sign that this one differs.
    pub fn may_be_served_elsewhere(&self, id: &WorkerId, request: &SlotRequest) -> bool {
        let Some((worker, route)) = self.workers.get(id).zip(request.needs.route) else {
            return false;
        };
        let asked = RouteAndModel {
            route: route.into(),
            model: request.needs.model.clone(),
        };
        // An adapter may have been unloaded since the worker last listed its models.
        let is_listed = asked
            .model
            .as_deref()
            .is_some_and(|model| self.catalog.is_listed(model));
        let is_odd_one =
            !worker.route_history.has_served(route) && self.served.is_served_by_peer(&asked, id);
        let is_worth_trying =
            |other: &Worker| is_listed || is_odd_one || other.class != worker.class;
        self.best_ready_worker_among(request, is_worth_trying)
            .is_some()
    }

    /// Returns a ready worker that could serve a request, whose engine is `suitable`, and which the
    /// request has not tried. It is the one that is ranked best, if any has room.
    pub fn best_ready_worker(
        &self,
        request: &SlotRequest,
        suitable: impl Fn(&EngineInfo) -> bool,
    ) -> Option<WorkerId> {
        let has_engine = |worker: &Worker| worker.engine().is_some_and(|engine| suitable(engine));
        let worker = self.best_ready_worker_among(request, has_engine)?;
        Some(worker.spec.id.clone())
    }

    fn best_ready_worker_among(
        &self,
        request: &SlotRequest,
        is_wanted: impl Fn(&Worker) -> bool,
    ) -> Option<&Worker> {
        // The rule has to be the pick's own, or a request would wait for a worker that it never gets.
        let filter = self.catalog.select(&request.needs);
        let ranked = self.ranking.values().filter_map(|id| self.workers.get(id));
        ranked.chain(self.workers.values()).find(|worker| {
            worker.is_ready()
                && !request.tried.contains(&worker.spec.id)
                && filter.admit(worker.class).is_some()
                && is_wanted(worker)
        })
    }
}
