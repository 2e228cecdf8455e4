"""A pandas implementation of the event-based labels, written from their definitions. It shares no code with Limner.

A log is a data frame whose columns are named by role. Its times are zone-aware, and returns have negative amounts.
A label that the log cannot support has no column in the result. `available` is the set of columns and actions that
the log has.
"""

import numpy as np
import pandas as pd

TEXT_COLUMNS = ("user", "item", "action", "order", "payment", "category", "tag", "brand")
TOPIC_PLURALS = {"category": "categories", "tag": "tags", "brand": "brands"}
NON_ACTIVITY_ACTIONS = ["impression", "return", "adjustment"]
NON_POSITIVE_ACTIONS = [*NON_ACTIVITY_ACTIONS, "dislike", "other"]
EXPLICIT_ACTIONS = ["rate", "like", "dislike", "favorite", "tag"]
ACTION_WEIGHTS = {"share": 2, "comment": 2, "cart": 3, "favorite": 3, "like": 3, "purchase": 5}
COUNT_WINDOWS_DAYS = (7, 30, 90)
UNDATED_AGE_DAYS = 20_000
EPOCH = pd.Timestamp(0)
ONE_DAY = pd.Timedelta(days=1)


def compute_facts(log, as_of=None, extra_user_ids=(), horizon_days=None, rating_midpoint=3):
    """Return one row per user. `extra_user_ids` come from a users file, and `as_of` is in the zone of the log."""
    events, available, span_days = prepare_events(log, as_of, extra_user_ids)
    activity = events[~events.action.isin(NON_ACTIVITY_ACTIONS)]
    labels = compute_activity_labels(activity, available) | compute_rating_labels(events, available)
    if "time" in available:
        as_of_day = (as_of.tz_localize(None) - EPOCH).days
        event_days = list_event_days(activity)
        labels |= compute_calendar_labels(event_days, labels["events"], as_of_day)
    if "clock" in available:
        labels |= compute_visit_labels(activity, labels["events"], available)
    if "purchase" in available:
        purchases = events.loc[events.action == "purchase"]
        labels |= compute_order_labels(purchases, events.loc[events.action == "return"], available)
        if {"item", "amount"} <= available:
            labels |= compute_price_labels(purchases, available)
        if "time" in available:
            event_days = list_event_days(purchases)  # Purchases, if there are any, also define the lifecycle.
            labels |= compute_purchase_day_labels(event_days, as_of_day)
        labels |= compute_rfm_labels(labels, group_by_user(purchases).size() > 0)
    if "time" in available:
        event_counts = group_by_user(purchases if "purchase" in available else activity).size()
        has_returns = group_by_user(events.loc[events.action == "return"]).size() > 0
        event_counts = event_counts.mask(has_returns & (event_counts == 0))
        horizon_days = horizon_days or infer_horizon_days(event_days, span_days)
        labels["lifecycle"] = compute_lifecycle(event_days, event_counts, as_of_day, horizon_days)
    if {"item", "time"} <= available and available & {"cart", "favorite"}:
        labels |= compute_intent_labels(events)
    labels |= compute_interest_labels(events, available, rating_midpoint)
    return pd.DataFrame(labels).set_axis(events.user.cat.categories)


def compute_preferences(log, as_of=None, extra_user_ids=()):
    """Return the mined preference labels, with one row per user."""
    events, available, _ = prepare_events(log, as_of, extra_user_ids)
    transactions = events[events.action.isin(["purchase", "return"])]
    purchases = transactions[transactions.action == "purchase"]
    labels = {}
    if {"purchase", "amount", "category"} <= available:
        spend = sum_by_term(transactions, "category", "amount").round(6)
        labels["purchase_preference"] = select_top_terms(spend[spend > 0], 3)
    if {"purchase", "item"} <= available:
        line_counts = purchases.groupby(["user", "item"], observed=True).size()
        labels["usual_items"] = select_top_terms(line_counts[line_counts >= 2], 5)
    if {"purchase", "payment"} <= available:
        labels["payment_preference"] = find_majority(purchases, "payment", "mixed")
    if {"purchase", "amount", "saving"} <= available:
        discounted_share = (purchases.saving > 0).groupby(purchases.user, observed=False).mean()
        discounted_share = discounted_share.where(group_by_user(purchases).size() >= 5)
        classes = ["full price", "mixed", "on discount"]
        labels["discount_preference"] = assign_classes(discounted_share, [0.25, 0.6], classes)
    return pd.DataFrame(labels, events.user.cat.categories)


def prepare_events(log, as_of, extra_user_ids):
    """Return the identified events before `as_of` by user and time, what the log has, and its span in days."""
    if as_of is not None and (is_future := log.time >= as_of).any():
        log = log[~is_future]
    log = log.astype({name: "category" for name in TEXT_COLUMNS if name in log})
    actions = set(log.action.unique())
    available = {name for name in log if log[name].notna().any()} | actions
    if actions - {"purchase", *NON_ACTIVITY_ACTIONS}:
        available.add("browsing")
    log["user"] = log.user.cat.set_categories(log.user.cat.categories.union(pd.Index(extra_user_ids, dtype="str")))
    if available & {"discount", "subsidy"}:
        log["saving"] = log.filter(["discount", "subsidy"]).sum(axis=1)
        available.add("saving")
    span_days = None
    if "time" in available:
        log = log.sort_values(["user", "time"], na_position="first", ignore_index=True)
        since_epoch = log.time.dt.tz_localize(None) - EPOCH
        log["day"] = since_epoch // ONE_DAY
        log["clock"] = since_epoch % ONE_DAY
        log["age_days"] = (as_of.tz_localize(None) - EPOCH).days - log.day
        span_days = log.age_days.max()
        distinct_clock_count = log.clock[log.clock > pd.Timedelta(0)].nunique()
        if distinct_clock_count > (2 if log.day.nunique() >= 10 else 0):
            available.add("clock")
    return log[log.user.notna()], available, span_days


def group_by_user(frame):
    return frame.groupby("user", observed=False)


def assign_classes(values, edges, classes):
    return pd.cut(values.round(9), [-np.inf, *edges, np.inf], right=False, labels=classes)


def mask_unknown_zeros(counts, event_counts):
    """A count of 0 is unknown for a user whose events lack the counted field."""
    return counts.where((counts > 0) | (event_counts == 0))


def compute_quantile_scores(values, quantile_count):
    return 1 + quantile_count * (values.rank(method="min") - 1) // values.count()


def find_majority(frame, column, default, min_row_count=1):
    """Return the value of `column` in more than half of each user's rows, or else `default`."""
    counts = frame.groupby(["user", column], observed=False).size().unstack()
    if counts.empty:
        return None
    row_counts = counts.sum(axis=1)
    most_frequent = counts.idxmax(axis=1).astype("str")
    return most_frequent.where(2 * counts.max(axis=1) > row_counts, default).where(row_counts >= min_row_count)


def select_top_terms(values, term_count):
    """Return each user's best terms. `values` is indexed and sorted by (user, term), which also breaks ties."""
    top_values = values.sort_values(ascending=False, kind="stable").groupby(level=0, observed=True).head(term_count)
    pairs = top_values.rename_axis(["user", "term"]).index.to_frame(index=False).sort_values("user", kind="stable")
    starts = np.flatnonzero(~pairs.user.duplicated())
    term_lists = np.split(pairs.term.to_numpy(object), starts)[1:]  # Much faster than agg(list).
    return pd.Series(term_lists, pd.CategoricalIndex(pairs.user.iloc[starts]), object)


def sum_by_term(frame, column, value_columns):
    """Return sums by user and term. A value of `column` may hold several terms, so values are summed, then split."""
    sums = frame.groupby(["user", column], observed=True)[value_columns].sum()
    distinct_values = frame[column].cat.categories.astype("str").to_series()
    if not distinct_values.str.contains("|", regex=False).any():
        return sums.rename_axis(["user", "term"])
    terms = distinct_values.str.split("|").explode().astype("category").rename("term")
    terms = terms.set_axis(pd.CategoricalIndex(terms.index, dtype=frame[column].dtype))
    return sums.reset_index().join(terms, on=column).groupby(["user", "term"], observed=True)[value_columns].sum()


def select_window(frame, window_days):
    return frame[frame.age_days <= window_days]


def has_undated_events(frame):
    return group_by_user(frame.loc[frame.age_days.isna(), ["user"]]).size() > 0


def count_by_action(frame):
    counts = frame.groupby(["user", "action"], observed=False).size().unstack()
    return counts.reindex(columns=frame.action.cat.categories)


def compute_activity_labels(activity, available):
    counts_by_suffix = {"": count_by_action(activity)}
    if "time" in available:
        ages = activity[["user", "action", "age_days"]]
        is_fully_dated = count_by_action(ages[ages.age_days.isna()]) == 0
        for days in COUNT_WINDOWS_DAYS:
            counts_by_suffix[f"_{days}d"] = count_by_action(select_window(ages, days)).where(is_fully_dated)
    labels = {}
    for suffix, counts in counts_by_suffix.items():
        labels[f"events{suffix}"] = counts.sum(axis=1, skipna=False)
        for action in available & {"view", "click", "cart", "favorite", "like"}:
            labels[f"{action}s{suffix}"] = counts[action]
    is_explicit = activity.action.isin(EXPLICIT_ACTIONS)
    if "rating" in available:
        is_explicit |= activity.rating.notna()
    labels["explicit_share"] = is_explicit.groupby(activity.user, observed=False).mean()
    labels["implicit_share"] = 1 - labels["explicit_share"]
    if "item" in available:
        labels["items"] = group_by_user(activity).item.nunique()
    if "duration" in available:
        labels["duration"] = group_by_user(activity).duration.sum(min_count=1)
    return labels


def compute_rating_labels(events, available):
    if "rating" not in available:
        return {}
    ratings = events[events.rating.notna()]
    labels = {"ratings": group_by_user(ratings).size(), "mean_rating": group_by_user(ratings).rating.mean().round(6)}
    if "time" in available:
        for days in COUNT_WINDOWS_DAYS:
            window_counts = group_by_user(select_window(ratings, days)).size()
            labels[f"ratings_{days}d"] = window_counts.mask(has_undated_events(ratings))
    means = labels["mean_rating"].where(labels["ratings"] >= 5)
    percentile_ranks = (means.rank() - 0.5) / means.count()
    labels["rating_habit"] = assign_classes(percentile_ranks, [0.25, 0.75], ["critical", "middling", "generous"])
    return labels


def list_event_days(events):
    """Return one row per user and day, with the gap to the user's previous day."""
    event_days = events[["user", "day"]].dropna().drop_duplicates()
    return event_days.assign(gap=group_by_user(event_days).day.diff())


def compute_calendar_labels(event_days, event_counts, as_of_day):
    day_counts = group_by_user(event_days).size()
    first_day = group_by_user(event_days).day.min()
    last_day = group_by_user(event_days).day.max()
    elapsed_days = as_of_day - first_day
    frequency = assign_classes(elapsed_days / day_counts, [3, 14, 60], ["daily", "weekly", "monthly", "rarely"])
    is_weekend = (event_days.day + 3) % 7 >= 5  # The epoch was a Thursday.
    weekend_share = is_weekend.groupby(event_days.user, observed=False).mean().where(day_counts >= 5)
    return {
        "active_days": mask_unknown_zeros(day_counts, event_counts),
        "first_active": pd.to_datetime(first_day, unit="D"),
        "last_active": pd.to_datetime(last_day, unit="D"),
        "days_since_active": as_of_day - last_day,
        "frequency": frequency.where((elapsed_days >= 14) & ((day_counts >= 3) | (frequency == "rarely"))),
        "time_of_week": assign_classes(weekend_share, [0.15, 0.5], ["weekdays", "all week", "weekends"]),
    }


def compute_visit_labels(activity, event_counts, available):
    timed_events = activity.loc[activity.clock > pd.Timedelta(0), ["user", "time", "clock"]]
    gaps = timed_events.time.diff()
    starts_visit = (timed_events.user != timed_events.user.shift()) | (gaps > pd.Timedelta(minutes=30))
    visit_starts = timed_events[starts_visit]
    start_hours = visit_starts.clock.dt.total_seconds() / 3600
    periods = assign_classes(start_hours, [6, 12, 18], ["night", "morning", "afternoon", "evening"])
    labels = {
        "visits": mask_unknown_zeros(group_by_user(visit_starts).size(), event_counts),
        "time_of_day": find_majority(visit_starts.assign(period=periods), "period", "any time", min_row_count=3),
    }
    if "browsing" in available:
        visit_seconds = gaps.dt.total_seconds().mask(starts_visit).groupby(timed_events.user, observed=False).sum()
        labels["visit_minutes"] = visit_seconds / 60 / labels["visits"]
    return labels


def count_orders(purchases, available):
    has_order_id = purchases.order.notna() if "order" in available else pd.Series(False, purchases.index)
    order_id_counts = group_by_user(purchases).order.nunique() if "order" in available else 0
    day_counts = group_by_user(purchases[~has_order_id]).day.nunique() if "time" in available else 0
    return mask_unknown_zeros(order_id_counts + day_counts, group_by_user(purchases).size())


def compute_net_spend(purchases, returns):
    amounts = group_by_user(pd.concat([purchases[["user", "amount"]], returns[["user", "amount"]]])).amount
    return amounts.sum().round(6).mask((amounts.count() == 0) & (amounts.size() > 0))


def compute_order_labels(purchases, returns, available):
    labels = {}
    if available & {"order", "time"}:
        labels["orders"] = count_orders(purchases, available)
    if "amount" in available:
        labels["spend"] = compute_net_spend(purchases, returns)
    for days in (30, 90) if "time" in available else ():
        recent_purchases = select_window(purchases, days)
        labels[f"orders_{days}d"] = count_orders(recent_purchases, available).mask(has_undated_events(purchases))
        if "amount" in available:
            recent_spend = compute_net_spend(recent_purchases, select_window(returns, days))
            labels[f"spend_{days}d"] = recent_spend.mask(has_undated_events(purchases) | has_undated_events(returns))
    if {"orders", "spend"} <= labels.keys():
        labels["order_value"] = labels["spend"] / labels["orders"].where(labels["orders"] > 0)
    if "return" in available:
        labels["return_rate"] = compute_return_rate(purchases, returns, available)
    if {"amount", "saving"} <= available:
        money_columns = [name for name in ("amount", "discount", "saving") if name in available]
        sums = group_by_user(purchases[purchases.amount.notna()])[money_columns].sum()
        labels["discount_depth"] = (sums.saving / (sums.amount + sums.get("discount", 0))).round(6)
        if "orders" in labels:
            terciles = compute_quantile_scores(labels["discount_depth"].where(labels["orders"] >= 5), 3)
            labels["promotion_sensitivity"] = assign_classes(terciles, [2, 3], ["low", "medium", "high"])
    return labels


def compute_return_rate(purchases, returns, available):
    line_counts = group_by_user(purchases).size()
    rate = group_by_user(returns).size() / line_counts.where(line_counts > 0)
    if "amount" in available:
        returned_value = -group_by_user(returns).amount.sum(min_count=1)
        rate = (returned_value / group_by_user(purchases).amount.sum(min_count=1)).fillna(rate)
    return rate.clip(upper=1)


def compute_price_labels(purchases, available):
    list_value = purchases.amount + (purchases.discount.fillna(0) if "discount" in available else 0)
    log_price = np.log(list_value / (purchases.quantity.fillna(1) if "quantity" in available else 1))
    if "category" in available:
        mean_log_price = log_price.groupby(purchases.category, dropna=False).transform("mean")
    else:
        mean_log_price = log_price.mean()
    log_ratios = (log_price - mean_log_price).groupby(purchases.user, observed=False)
    price_level = np.exp(log_ratios.mean())
    reliable_level = price_level.round(6).where(log_ratios.count() >= 3)
    return {
        "price_level": price_level,
        "price_tier": assign_classes(reliable_level, [0.9, 1.1], ["low", "middle", "high"]),
    }


def compute_purchase_day_labels(purchase_days, as_of_day):
    first_day = group_by_user(purchase_days).day.min()
    last_day = group_by_user(purchase_days).day.max()
    gaps = group_by_user(purchase_days).gap
    variation = (gaps.std(ddof=0) / gaps.mean()).where(gaps.count() >= 4)
    return {
        "first_purchase": pd.to_datetime(first_day, unit="D"),
        "last_purchase": pd.to_datetime(last_day, unit="D"),
        "days_since_purchase": as_of_day - last_day,
        "purchase_interval": gaps.mean(),
        "purchase_rhythm": assign_classes(variation, [0.5, 1.2], ["regular", "varying", "in bursts"]),
    }


def compute_rfm_labels(labels, is_buyer):
    sources = {
        "recency_score": ("days_since_purchase", -1),
        "frequency_score": ("orders", 1),
        "monetary_score": ("spend", 1),
    }
    scores = {
        name: compute_quantile_scores(sign * labels[source_name].where(is_buyer), 5)
        for name, (source_name, sign) in sources.items()
        if source_name in labels
    }
    if len(scores) < len(sources):
        return scores
    recency, frequency, monetary = scores.values()
    segments = ["hibernating", "slipping big spender", "slipping regular", "slipping champion"]
    segments += ["occasional", "big spender", "regular", "champion"]
    segment_indices = 4 * (recency >= 3) + 2 * (frequency >= 4) + (monetary >= 4)
    is_known = (recency + frequency + monetary).notna()
    return scores | {"rfm_segment": segment_indices.map(dict(enumerate(segments))).where(is_known)}


def infer_horizon_days(event_days, span_days):
    typical_interval_days = group_by_user(event_days).gap.mean().quantile(0.75)
    choices = [days for days in (7, 14, 28, 60, 90, 180) if 4 * days <= span_days] or [7]
    return next((days for days in choices if days >= typical_interval_days), choices[-1])


def compute_lifecycle(event_days, event_counts, as_of_day, horizon_days):
    days_since_first = as_of_day - group_by_user(event_days).day.min()
    days_since_last = as_of_day - group_by_user(event_days).day.max()
    last_gap_days = group_by_user(event_days).gap.last()
    conditions = {
        "prospect": event_counts == 0,
        "new": days_since_first <= horizon_days,
        "revived": (days_since_last <= horizon_days) & (last_gap_days > 3 * horizon_days),
        "active": days_since_last <= horizon_days,
        "dormant": days_since_last <= 3 * horizon_days,
        "lost": days_since_last.notna(),
    }
    return pd.Series(np.select(list(conditions.values()), list(conditions), None), event_counts.index, "str")


def compute_intent_labels(events):
    recent_events = select_window(events[["user", "item", "action", "time", "age_days"]], 30)

    def find_last_times(actions):
        return recent_events[recent_events.action.isin(actions)].groupby(["user", "item"], observed=True).time.max()

    intent_times = find_last_times(["cart", "favorite"])
    is_purchased_since = find_last_times(["purchase"]).reindex(intent_times.index) >= intent_times
    open_intents = intent_times[~is_purchased_since]
    return {
        "purchase_intent": open_intents.groupby("user", observed=False).size(),
        "wanted_items": select_top_terms(open_intents, 5),
    }


def compute_interest_labels(events, available, rating_midpoint):
    roles = [role for role in TOPIC_PLURALS if role in available and role in events]
    if not roles:
        return {}
    event_weights = events.weight.fillna(1) if "weight" in available else 1
    is_positive = ~events.action.isin(NON_POSITIVE_ACTIONS) & (event_weights > 0)
    if "rating" in available:
        is_positive &= ~(events.rating < rating_midpoint)
    action_weights = events.action.map(lambda action: ACTION_WEIGHTS.get(action, 1)).astype(float)
    decay = 0.5 ** (events.age_days.fillna(UNDATED_AGE_DAYS) / 90) if "time" in available else 1
    weights = event_weights * action_weights * decay
    positive_events = events[["user", *roles]].assign(event_count=1, weight=weights)[is_positive]

    labels = {}
    role_scores = []
    for role in roles:
        sums = sum_by_term(positive_events, role, ["event_count", "weight"])
        shares = sums.weight / sums.weight.groupby("user", observed=True).transform("sum")
        user_count = shares.index.get_level_values("user").nunique()
        mean_shares = shares.groupby("term", observed=True).transform("sum") / user_count
        has_term = shares >= mean_shares / 4
        is_universal = has_term.groupby("term", observed=True).transform("sum") >= 0.9 * user_count
        mean_shares = mean_shares.mask(is_universal & (user_count >= 20), 1)
        scores = shares * np.log((shares + 0.01) / (mean_shares + 0.01))
        scores = scores.astype("float32")[shares > mean_shares + 1e-10]  # In float32, rounding noise breaks no tie.
        role_scores.append(scores)
        labels[f"top_{TOPIC_PLURALS[role]}"] = select_top_terms(sums.event_count, 5)
        labels[f"{role}_interests"] = select_top_terms(scores, 5)
    total_scores = pd.concat(role_scores).groupby(["user", "term"], observed=True).sum()
    return labels | {"interests": select_top_terms(total_scores, 10)}
