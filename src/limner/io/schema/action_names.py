"""Maps the raw values of an action column, in English and Chinese, to Limner's actions."""

from collections.abc import Iterable, Mapping

from limner.common.i18n import Message
from limner.data.events.actions import ACTIONS
from limner.errors import create_unknown_name_error
from limner.io.schema.column_names import normalize_name

_SYNONYMS_BY_ACTION = {
    "view": "pv viewed views pageview browse visit read detail viewitem productview productviewed 浏览 查看 访问 阅读",
    "click": "clk clicked clicks tap selectitem 点击",
    "search": "searched query 搜索",
    "play": "played watch watched listen listened download 播放 观看 收听 下载",
    "share": "shared forward 分享 转发",
    "comment": "commented review reply 评论",
    "cart": "addtocart addcart addedtocart addtobasket productadded checkout begincheckout "
    "加购 加购物车 加入购物车 购物车",
    "purchase": "buy bought purchased order ordered ordercompleted pay paid payment sale transaction "
    "invoice salesinvoice salesreceipt 购买 下单 支付 付款 成交 消费 销售 销售单 零售单",
    "tag": "tagged 打标签 标签",
    "favorite": "fav favourite favorited collect bookmark save wishlist addtowishlist "
    "productaddedtowishlist follow 收藏 关注",
    "like": "liked upvote thumbsup 点赞 喜欢 赞",
    "rate": "rated rating 评分 打分 评价",
    "dislike": "disliked downvote thumbsdown hide notinterested 不喜欢 不感兴趣 踩",
    "return": "returned refund refunded creditnote creditmemo 退货 退款 退货单 退款单 销售退货",
    "impression": "imp show shown exposure expose 曝光 展示 展现",
    "uncart": "removefromcart removecart removedfromcart cartremove deletefromcart removefrombasket productremoved "
    "删除购物车 移出购物车 移除购物车 购物车删除 取消加购",
    "unfavorite": "unfav unfavourite unfavorited uncollect unbookmark unsave unfollow removefavorite "
    "removefromwishlist productremovedfromwishlist 取消收藏 删除收藏 取消关注",
    "other": "login logout signin signup register unlike 登录 退出 注册",
}

_ORDER_PLACEMENT_VALUES = {"order", "ordered", "下单"}
_PAYMENT_VALUES = {"pay", "paid", "payment", "支付", "付款"}


def _build_default_mapping() -> dict[str, str]:
    mapping = {action: action for action in ACTIONS}
    for action, synonyms in _SYNONYMS_BY_ACTION.items():
        mapping |= dict.fromkeys(synonyms.split(), action)
    return mapping


_DEFAULT_MAPPING = _build_default_mapping()


def build_action_mapping(overrides: Mapping[str, str], observed_values: Iterable[str] = ()) -> dict[str, str]:
    """Return the action for each known raw value, keyed by `normalize_action_value`.

    Args:
        overrides: The `actions` option, which takes precedence over the built-in synonyms.
        observed_values: Raw values of the log. If one means payment, then placing an order maps to "cart", so that
            each purchase counts once.

    Raises:
        InvalidParameterError: If `overrides` maps a value to an unknown action.
    """
    mapping = _DEFAULT_MAPPING.copy()
    if _PAYMENT_VALUES & set(map(normalize_action_value, observed_values)):
        mapping |= dict.fromkeys(_ORDER_PLACEMENT_VALUES, "cart")
    for raw_value, action_name in overrides.items():
        action = _DEFAULT_MAPPING.get(normalize_name(action_name))
        if action is None:
            raise create_unknown_name_error(Message("action"), action_name, ACTIONS, parameter="actions")
        mapping[normalize_action_value(raw_value)] = action
    return mapping


def normalize_action_value(raw_value: str) -> str:
    """Return the lookup key of a raw action value. A numeric code keeps its sign, so that -1 differs from 1."""
    code = raw_value.strip().removesuffix(".0")
    if code.removeprefix("-").isdecimal():
        return code
    return normalize_name(raw_value) or raw_value
