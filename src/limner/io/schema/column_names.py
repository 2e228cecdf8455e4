"""The column names that Limner recognizes for each role, in English and Chinese, as `normalize_name` spells them."""

import re
import unicodedata

from limner.io.schema.identity_names import ID_COLUMN_NAMES
from limner.io.schema.ranked_names import RankedNames, add_id_suffixes

_TRAILING_BRACKETS_PATTERN = r"(?<=.)[(\[【][^)\]】]*[)\]】]\s*$"
_SIMPLIFIED_CHARACTERS = str.maketrans(
    "訂單編號碼會員戶買賣時間數價額實際運費稅幣別狀態貨稱標題類優計總應"
    "電話機郵帳賬銷產後購發關閉敗確認簽評處過無請絕結輸廢個門顧測試",
    "订单编号码会员户买卖时间数价额实际运费税币别状态货称标题类优计总应"
    "电话机邮帐账销产后购发关闭败确认签评处过无请绝结输废个门顾测试",
)


def _add_amount_suffixes(names: str) -> str:
    """Return each of the space-separated `names`, both as it is and followed by "amount"."""
    return " ".join(f"{name} {name}{'amount' if name.isascii() else '金额'}" for name in names.split())


_ITEM_NOUNS = (
    "item product movie artist bookmark article goods book song track video film 商品 物品 产品 货品 物料 宝贝 电影"
)

PAYMENT_TIME_NAMES = "paytime paidat 付款时间 支付时间 订单付款时间 买家付款时间"

PAYMENT_STATUS_NAMES = "paymentstatus paystatus financialstatus 支付状态 付款状态"

PAID_AMOUNT_NAMES = (
    "amountpaid paidamount payamount paymentamount totalpaid paidtotal grandtotal netamount "
    "实付金额 实付款 实付 实收金额 支付金额 付款金额 实际支付金额 实际付款金额 实付总额 "
    "买家实际支付金额 买家实付金额 用户实付金额 订单实付金额 商品实付金额 实际成交金额 商品实际成交金额"
)
"""The names of an amount that is final, which take precedence over list amounts and other totals."""

LINE_AMOUNT_NAMES = (
    "amount linetotal lineamount productnetrevenue salesvalue salesamount sales netsales revenue 金额 销售额 销售金额 "
    "nettotal 成交金额 消费金额 交易金额"
)
TOTAL_NAMES = (
    "total totalamount amounttotal totalprice orderamount ordertotal ordervalue totalsales spend "
    "订单金额 订单总额 订单总金额 总金额 总价"
)
SUBTOTAL_NAMES = "subtotal linesubtotal 小计 商品总价 商品金额"

EVENT_COLUMN_NAMES: dict[str, RankedNames] = ID_COLUMN_NAMES | {
    "item": (
        f"item iid stockcode {add_id_suffixes(_ITEM_NOUNS)} 货号 asin isbn",
        "lineitemsku sku skuid skucode sku编码 商家编码 "
        "contentid newsid postid venueid businessid placeid 内容id 文章id 视频id",
        _ITEM_NOUNS,
    ),
    "action": (
        "action actiontype eventtype behavior behaviour behaviortype behaviourtype interactiontype "
        "行为 行为类型 用户行为 事件类型 操作类型 动作",
        "event eventname interaction activity transactiontype 事件 事件名称 操作 交易类型",
        "type 类型",
    ),
    "time": (
        "timestamp time datetime ts eventtime eventtimestamp actiontime transactiontime transactiontimestamp "
        "ordertime orderedat invoicedate purchasetime visittime visitdatetime unixtime unixreviewtime occurredat "
        "时间 时间戳 日期时间 下单时间 行为时间 事件时间 操作时间 交易时间 成交时间 购买时间 消费时间 访问时间 "
        "订单时间 销售时间 订单创建时间 订单提交时间 订单成交时间 订单下单时间 "
        "ordertimestamp orderpurchasetimestamp placedat "
        f"{PAYMENT_TIME_NAMES}",
        "date eventdate orderdate transactiondate purchasedate visitdate saledate createdat createtime "
        "created createddate datecreated creationdate ordercreationdate ordercreatedat createdtime createdon "
        "日期 下单日期 订单日期 交易日期 购买日期 销售日期 消费日期 付款日期 创建时间",
    ),
    "year": ("year dateyear 年 年份",),
    "month": ("month datemonth 月 月份",),
    "day": ("day dateday 日",),
    "hour": ("hour datehour 时 小时",),
    "minute": ("minute dateminute 分",),
    "second": ("second datesecond 秒",),
    "clock": ("clock timeofday 时刻",),
    "tag": ("tag tags tagname tagvalue 标签 标签名称", add_id_suffixes("tag 标签")),
    "rating": ("rating ratings stars 评分 打分 星级", "score overall"),
    "query": ("query searchquery searchterm keyword 搜索词 关键词",),
    "weight": ("weight 权重", "playcount plays 播放次数"),
    "order": (
        f"{add_id_suffixes('order 订单 主订单')} 订单",
        f"{add_id_suffixes('invoice basket transaction receipt 交易 小票 单据 商户订单')} order invoice basket "
        "incrementid ordername 单号 销售单号 流水号 交易流水号",
    ),
    "quantity": (
        "lineitemquantity productqty quantity qty units quantityordered qtyordered orderquantity itemquantity "
        "成交数量 数量 购买数量 商品数量 销量 销售数量 订购数量 件数 宝贝总数量 货品数量",
    ),
    "returned_quantity": (
        "returnedquantity returnquantity quantityreturned returnedqty returnqty qtyreturned refundedquantity "
        "qtyrefunded 退货数量 退款数量",
    ),
    "price": (
        "netunitprice paidunitprice 成交单价 实付单价 折后单价",
        "unitprice priceeach priceperunit 单价 商品单价",
        "lineitemprice price itemprice productprice 价格 售价 商品价格",
    ),
    "list_price": ("listprice originalprice regularprice 原价 标价 吊牌价 商品原价",),
    "amount": (PAID_AMOUNT_NAMES, LINE_AMOUNT_NAMES, TOTAL_NAMES, SUBTOTAL_NAMES),
    "shipping": (
        "shipping shippingcost shippingfee shippingamount shippingprice shippingtotal totalshipping shippingcharge "
        "shippingcharges shippingandhandling ordershipping buyerpaidshippingfee "
        "deliveryfee deliverycharge freight freightamount freightvalue postage "
        "运费 邮费 配送费 快递费 运费金额 买家应付邮费",
    ),
    "tax": ("tax taxes taxamount taxtotal totaltax salestax ordersalestax ordertax vat vatamount gst 税费 税额 税金",),
    "currency": ("currency currencycode ordercurrency ccy 币种 货币 币别",),
    "discount": (
        "totaldiscount totaldiscounts discounttotal totaldiscountamount "
        "总优惠 总优惠金额 优惠总额 优惠总金额 优惠合计 折扣总额",
        "lineitemdiscount linediscount discountamount discountamt discountvalue 折扣金额 折扣额 优惠金额 优惠",
        "discount discounts disc 折扣",
        "discountrate discountratio discountpercent discountpercentage discountpct percentoff "
        "折扣率 折扣比例 优惠率 优惠比例",
    ),
    "subsidy": ("totalsubsidy subsidy subsidyamount 补贴 补贴金额 总补贴 补贴总额 补贴合计",),
    "payment": ("paymentmethod paymenttype paytype 支付方式 付款方式", "payment"),
    "duration": ("duration dwelltime 时长 停留时长 停留时间",),
    "category": (
        "category categories categoryname productcategory itemcategory genre genres "
        "类别 类目 品类 分类 商品类别 商品类目 商品分类 类目名称",
        "categorycode",
        f"cateid catid {add_id_suffixes('category 类别 类目 品类 商品类目')}",
    ),
    "brand": (
        "brand brands brandname productbrand itembrand 品牌 品牌名 品牌名称 商品品牌 产品品牌",
        add_id_suffixes("brand 品牌"),
    ),
    "title": (
        "title itemname productname itemtitle producttitle 标题 商品名称 商品标题 宝贝标题 产品名称 商品名 "
        "货品名称 货品标题 物料名称",
        "description itemdescription lineitemname",
    ),
    "refund": (
        "refundamount refundedamount amountrefunded totalrefunded totalrefund refundtotal orderrefundamount "
        "退款金额 已退款金额 商品已退款金额",
        "refund refunds refunded 退款",
    ),
    "refund_status": (
        "refundstatus returnstatus aftersalestatus aftersalesstatus refund refunded returned isrefunded isreturned "
        "退款状态 售后状态 退货状态 维权状态 商品退款状态 订单退款状态 是否退款 是否退货",
    ),
    "cancelled": ("cancelled canceled iscancelled iscanceled void voided isvoid 是否取消 是否作废",),
    "paid": ("paid ispaid 是否付款 是否支付",),
    "store": (
        add_id_suffixes("store shop branch 门店 店铺"),
        "store shop branch storename shopname 门店 店铺 门店名称 店铺名称",
    ),
    "status": (f"orderstatus transactionstatus 订单状态 交易状态 {PAYMENT_STATUS_NAMES}", "status 状态"),
    "campaign": ("campaign utmcampaign campaignname 活动名称 广告计划", add_id_suffixes("campaign ad 活动 广告")),
    "event_id": ("eventid 事件id", "messageid insertid eventuuid"),
}

DISCOUNT_COMPONENT_NAMES: RankedNames = (
    _add_amount_suffixes(
        "retaildisc retaildiscount storediscount shopdiscount sellerdiscount 店铺优惠 商家优惠 卖家优惠"
    ),
    _add_amount_suffixes("couponmatchdisc couponmatchdiscount"),
    _add_amount_suffixes("coupondisc coupondiscount voucherdiscount 优惠券抵扣 优惠券优惠")
    + " couponamount voucheramount 优惠券金额",
    _add_amount_suffixes("promodiscount promotiondiscount 促销优惠 活动优惠"),
    _add_amount_suffixes("memberdiscount loyaltydiscount 会员优惠 会员折扣"),
    _add_amount_suffixes("platformdiscount 平台优惠"),
    _add_amount_suffixes("满减 满减优惠"),
    _add_amount_suffixes("支付优惠"),
    _add_amount_suffixes("红包抵扣"),
    _add_amount_suffixes("积分抵扣"),
)
"""The components of a discount, which are summed. Each string holds the synonyms of one component."""

SUBSIDY_COMPONENT_NAMES: RankedNames = (
    _add_amount_suffixes("platformsubsidy 平台补贴"),
    _add_amount_suffixes("manufacturerdiscount 厂家补贴 厂商补贴 品牌补贴") + " manufacturercouponamount",
    _add_amount_suffixes("governmentsubsidy 政府补贴 国家补贴 国补"),
)
"""The components of a subsidy, in the same form as `DISCOUNT_COMPONENT_NAMES`."""

DISCOUNT_UNIT_ROLES = ("discount_amount", "discount_rate", "paid_rate")
"""Roles that specify a discount column together with its unit."""

ORDER_LEVEL_ROLES = {
    "amount": "order_total",
    "refund": "order_refund",
    "shipping": "order_shipping",
    "tax": "order_tax",
    "discount": "order_discount",
}
"""For each role that holds an amount of one line, the role that holds that amount for the whole order."""

EVENT_ROLES = (*EVENT_COLUMN_NAMES, *DISCOUNT_UNIT_ROLES, "list_amount", *ORDER_LEVEL_ROLES.values())
"""All roles that the `columns` option accepts for an event log."""

DEMOGRAPHIC_COLUMN_NAMES: dict[str, RankedNames] = {
    "gender": ("gender sex 性别",),
    "age": ("age 年龄", "agegroup ageband agerange agebracket agedesc 年龄段 年龄区间 年龄层"),
    "birth": (
        "birthday birthdate dateofbirth dob birth born 生日 出生日期 出生年月日",
        "birthyear yearofbirth yearbirth yob 出生年月 出生年份 出生年",
    ),
    "region": (
        "region 地区 区域 地域 所在地区 所在地",
        "province state stateprovince 省份 省 所在省份 省市",
        "city 城市 市 所在城市 常住城市",
        "country countryname countrycode countryregion 国家 国家地区",
    ),
    "income": (
        "income annualincome yearlyincome monthlyincome incomelevel incomerange incomeband incomegroup incomedesc "
        "年收入 月收入 收入水平 收入区间 家庭收入",
        "salary 收入 月薪 年薪",
    ),
    "education": ("education educationlevel 学历 最高学历 教育程度 受教育程度 教育水平 文化程度",),
    "occupation": ("occupation profession 职业", "job 职业类型"),
    "joined": (
        "signupdate signuptime signedupat joindate joined joinedat datejoined registrationdate registrationtime "
        "registerdate registertime registeredat regdate regtime membersince customersince "
        "注册日期 注册时间 入会日期 入会时间 开卡日期 开卡时间",
    ),
}
"""Self-reported user attributes. Names such as location and created_at are omitted: in a log they describe events."""

CONTACT_COLUMN_NAMES: RankedNames = (
    f"{add_id_suffixes('friend contact followee follower 好友')} friend friends contact 好友 联系人id",
)
_TITLE_NAMES, _DESCRIPTION_NAMES = EVENT_COLUMN_NAMES["title"]
TIMESTAMP_NAMES, _DATE_NAMES = EVENT_COLUMN_NAMES["time"]
_ITEM_TITLE_NAMES = (_TITLE_NAMES, "name 名称", _DESCRIPTION_NAMES)
_SLOT_COLUMN_NAMES: dict[str, RankedNames] = {
    "user": (*ID_COLUMN_NAMES["user"], *ID_COLUMN_NAMES["cookie"]),
    "request": (add_id_suffixes("request list slate 请求"), "request reqid"),
    "scene": ("scene sceneid scenename 场景 场景id 场景名称",),
    "item": (*EVENT_COLUMN_NAMES["item"], "arm armid actionid"),
    "position": ("position pos slot 位置 坑位 展示位置 曝光位置", "rank 排名 名次"),
}
_PROPENSITY_NAMES = (
    "propensity propensityscore pscore loggingpropensity loggingprobability loggingprob "
    "倾向分 倾向得分 倾向性得分 展示概率 曝光概率"
)
_PROBABILITY_NAMES = "probability prob chance actionprob actionprobability 概率"

TABLE_COLUMN_NAMES: dict[str, dict[str, RankedNames]] = {
    "users": ID_COLUMN_NAMES | {"user": (*ID_COLUMN_NAMES["user"], "id 编号")},
    "items": {
        "item": (*EVENT_COLUMN_NAMES["item"], "id 编号"),
        "title": _ITEM_TITLE_NAMES,
        "category": EVENT_COLUMN_NAMES["category"],
        "brand": EVENT_COLUMN_NAMES["brand"],
        "tag": EVENT_COLUMN_NAMES["tag"],
    },
    "tags": {
        "tag": (add_id_suffixes("tag 标签"), "id 编号"),
        "title": ("tagvalue tagname value name tag 标签 标签名称 名称",),
    },
    "contacts": {"user": ID_COLUMN_NAMES["user"], "contact": CONTACT_COLUMN_NAMES},
    "links": ID_COLUMN_NAMES
    | {
        "alias": ("alias aliasid otherid linkedid previousid oldid olduserid idvalue 别名",),
        "alias_kind": ("idtype idkind aliastype aliaskind type kind 类型 id类型",),
        "time": (f"{TIMESTAMP_NAMES} linkedat logintime 绑定时间 登录时间", _DATE_NAMES),
    },
    "impressions": _SLOT_COLUMN_NAMES
    | {
        "propensity": (_PROPENSITY_NAMES, _PROBABILITY_NAMES),
        "click": ("click clicked isclick isclicked clk 点击 是否点击", "clicks reward 点击数 点击次数"),
        "action": EVENT_COLUMN_NAMES["action"][:1],
        "explored": ("explored isexplored 是否探索",),
    },
    "policies": _SLOT_COLUMN_NAMES
    | {
        "probability": (
            "targetprobability targetprob 目标概率",
            _PROBABILITY_NAMES,
            _PROPENSITY_NAMES,
            "p share weight 占比 权重",
        ),
        "score": ("score 得分 分数",),  # Having a role keeps it from being used as a key of the policy.
    },
    "exposures": ID_COLUMN_NAMES
    | {
        "user": (*ID_COLUMN_NAMES["user"], "id unit unitid 编号"),
        "arm": (
            "arm variant variation armname variantname variantid variationid experimentgroup testgroup abgroup "
            "分组 组别 实验分组 实验组别",
            "group groupname bucket cell treatment condition 组 实验组",
            "version 版本",
        ),
        "time": (
            "exposedat exposuretime firstexposure firstexposedat assignedat assignmenttime enrolledat sentat "
            "曝光时间 首次曝光时间 进组时间 分组时间 发送时间",
            *EVENT_COLUMN_NAMES["time"],
        ),
        "experiment": ("experiment experimentid experimentname experimentkey 实验 实验id 实验名称",),
    },
}
"""The roles and column names of each kind of input other than an event log."""

ITEM_FALLBACK_NAMES = (_TITLE_NAMES, _DESCRIPTION_NAMES, *reversed(EVENT_COLUMN_NAMES["brand"]))
"""The columns that identify the item in a log without an item id: a title, else a brand id, else a brand name."""


def simplify_chinese(text: str) -> str:
    """Replace the traditional characters of known column names and statuses by their simplified forms."""
    return text.translate(_SIMPLIFIED_CHARACTERS)


def normalize_name(name: str) -> str:
    """Remove case, whitespace, punctuation and a trailing unit in brackets: "Unit Price (£)" becomes "unitprice"."""
    folded_name = simplify_chinese(unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"[\W_]+", "", re.sub(_TRAILING_BRACKETS_PATTERN, "", folded_name))


def separate_words(name: str) -> str:
    """Return the lowercase words of `name`, joined by spaces. A number or a run of Chinese is one word."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return " ".join(re.findall(r"[a-z]+|\d+|[^\W\d_a-z]+", spaced_name.casefold()))


def get_known_column_names(kind: str) -> set[str]:
    """Return all recognized column names for a `kind` of input, which header detection looks for."""
    names: set[str] = set()
    for ranked_names in TABLE_COLUMN_NAMES.get(kind, EVENT_COLUMN_NAMES).values():
        names.update(" ".join(ranked_names).split())
    return names
