"""The words that do not describe what an item is, in English and Chinese. English entries are lowercase."""


def _split_entries(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FUNCTION_WORDS = _split_entries("""
    about above after again against all almost along already also although always am among an and another any anyone
    anything are around as asked at away back be because been before being below between both but by can cannot could
    de del der des did die do does doing dont down du during each either el else en enough et etc even ever every few
    for from further get gets give gives go goes got had has have having he help helps her here hers him his how
    however if ii iii im in into is it its itself iv ive just keep keeps la le leave leaves les less let like made make
    makes many may me might more most much must my need needs never no non nor not now of off often on once only onto
    or other others our out over own per provide provides same shall she should since so some such than that the their
    them then there these they this those through to too under until up upon us use used uses using very via vs want
    was we well were what when where whether which while who whom whose why will with within without would yet you your
    youre youll yours one two three four five six seven eight nine ten twelve true false yes none null nan na unknown
""")
_UNITS_AND_SIZES = _split_entries("""
    oz ozs ounce ounces fl floz fluid ml mls cl dl ltr liter liters litre litres gal gallon gallons qt quart pt pint mg
    mcg gm gr gram grams kg kgs kilo lb lbs pound pounds mm cm km inch inches ft yd yard yards meter meters metre metres
    sq mah kw watt watts volt volts hz ghz mhz kb mb gb tb iu ct cnt count pk pkg pack packs package pc pcs piece pieces
    pair pairs dozen doz ea qty set sets lot lots unit units size sizes sized xxs xs xl xxl xxxl sm med lg lrg small
    medium large mini big jumbo giant extra regular wt weight net approx percent pct usd eur gbp rmb cny vol
""")
_MARKETING_WORDS = _split_entries("""
    new newest brand hot sale sales free shipping ship ships delivery best bestseller bestselling seller selling
    premium quality high deluxe luxury genuine authentic original official exclusive limited edition special offer
    offers deal deals discount discounted clearance bargain cheap price priced value bonus promo promotion buy shop
    wholesale retail arrival arrivals amazing awesome great good perfect nice beautiful lovely fantastic excellent
    superior super ultra ultimate popular trendy stylish fashion fashionable guarantee guaranteed warranty stock instock
    item items product products model sku ref code assorted asstd asst assortment misc miscellaneous various design
    designs style styles include includes included including feature features featuring available packaging vary plus
    pro professional advanced improved ideal easy latest rated must-have untitled description default title inc ltd llc
""")
_CHINESE_WORDS = _split_entries("""
    商品 产品 物品 宝贝 货号 型号 编号 规格 款式 品牌 系列 套装 组合 套餐 其他 其它 默认 未知 暂无 测试 适用
    适合 专用 通用 使用 可以 采用 具有 支持 含有 大号 中号 小号 加大 大码 均码 尺码 尺寸 大小 容量 重量 超大
    迷你 多色 可选 随机 颜色 时尚 潮流 经典 高级 高端 高档 优质 精选 精品 品质 特级 全新 新鲜 超级 必备 神器
    推荐 专业 正宗 原装 进口 活动 优惠 折扣 赠品 礼品装 发货 批发 散装 毫升 毫克 千克 公斤 厘米 毫米 英寸 款
    装 版 型 号 码 色 式 类 级 件 个 只 条 片 支 张 份 套 克 斤 升 元 年 月 日 新 大 小 男 女 送
    版本 旗舰 专柜 基本 根本
""")

STOP_WORDS = _FUNCTION_WORDS | _UNITS_AND_SIZES | _MARKETING_WORDS | _CHINESE_WORDS

CHINESE_FILLER_PATTERN = (
    r"(?:官方)?旗舰店|专[卖营]店|官方|官网|[包免]邮|免运费|顺丰|正品(?:保[证障])?|行货|新[款品]|上[市新]|爆[款品]|热[卖销]|畅销|特[价惠卖]|"
    r"促销|秒杀|限[时量]|抢购|清仓|现货|预售|直[销营发邮供]|厂家|自营|同款|网红|明星|百搭|[超特]值|实惠|划算|大促|满减|立减|到手价|"
    r"领券|优惠券|大容量|高颜值|[韩日]版|双十[一二]|买.送.|第二件|半价|[七7]天无理由|退换货?|天猫|淘宝|京东|拼多多|抖音|包郵|熱[賣銷]|特價|"
    r"整箱|[袋盒瓶罐箱桶]装|家庭装|[春夏秋冬]{1,2}[季款装]|ins风|(?<![a-z])ins(?=\p{Han})|[极急快]?[速秒]发(?![动热酵电])货?|当[天日]发货?|次日达|闪电发货|"
    r"直播间|李佳琦|小红书|百亿补贴|假一赔十|运费险|货到付款|工厂直[销发供]|断码|捡漏"
)
"""Marketing phrases, which are removed before segmentation because the segmenter splits or joins them arbitrarily."""

CHINESE_UNIT_PATTERN = (
    r"(?:毫[升克米安]|千克|公[斤分升]|"
    r"厘米|英寸|[克斤升米寸码号元岁段度抽层件个只条片支张份套包袋盒瓶罐箱桶卷双粒枚本册色年月款折听])装?"
)
"""The units and measure words that are removed after a number."""

MODIFIER_WORDS = _split_entries("""
    black white red blue green yellow pink purple brown grey gray beige ivory navy violet turquoise teal gold golden
    silver bronze dark pale bright clear color colour colored coloured multi multicolor multicolour women men unisex
    ladies
    黑色 白色 红色 蓝色 绿色 黄色 粉色 紫色 棕色 灰色 米色 金色 银色 橙色 纯色 男士 女士 男女 男款 女款 男式
    女式 家用
""")
"""Colors and target groups. They are keywords, but neither define nor name a topic."""

DESCRIPTIVE_WORDS = _split_entries("""
    acrylic aluminum bamboo brass canvas ceramic cotton enamel fabric felt glass leather linen metal plastic porcelain
    rubber silicone silk stainless steel wood wooden wool zinc antique classic cute elegant funky modern retro
    traditional vintage french english italian floral paisley polka polkadot dot spot spotty stripe striped round
    square oval long short tall thick thin soft hard heavy hanging folding portable natural organic pure fresh frozen
    dry whole sweet daily deep gentle love happy beauty collection formula kit system specialty
    纯棉 全棉 真皮 塑料 不锈钢 陶瓷 玻璃 实木 硅胶 加厚 加绒 超薄 宽松 修身 显瘦 气质 休闲 简约 复古 可爱
    创意 法式 日式 欧式 北欧 春秋 便携 无线 智能 防水 防滑 防摔 透气 保暖 补水 保湿 美白 清爽 天然 有机 营养
    低脂 原味 香辣 儿童 学生 成人 宿舍 办公室
""")
"""Materials, styles and qualities, which many kinds of product share. They count less toward a topic and its name."""

_CHINESE_PRODUCT_WORDS = _split_entries("""
    裙子 裤子 鞋子 靴子 袜子 帽子 杯子 盘子 筷子 勺子 桌子 椅子 凳子 柜子 被子 镜子 梳子 瓜子 饺子 粽子 口红 腮红
    眼影 精华 文胸 耳钉 戒指 手镯 沙发 枕头 空调 电视 鼠标 插座 音响 积木 拼图 蜂蜜 巧克力 牛排 罐头
""")
CHINESE_PRODUCT_SUFFIXES = tuple(
    "衣裤裙衫恤服装鞋靴袜帽巾包箱袋杯壶锅碗盘刀盒瓶桶架柜床桌椅垫被枕毯帘灯机器脑表镜壳膜线宝笔书本纸具品饰链环车球"
    "奶茶酒啡料汁水油米面粉饼干糖果菜肉鱼虾蛋糕片酱食粮液霜乳膏露皂剂刷套砂釉伞扇琴篷炉枪梳绳"
) + tuple(_CHINESE_PRODUCT_WORDS)
"""The endings of Chinese nouns for kinds of product, such as 连衣裙 or 保温杯."""

CHINESE_RETAIL_WORDS = _split_entries("""
    猫粮 狗粮 犬粮 猫砂盆 猫砂 猫爬架 猫条 成猫 幼猫 成犬 幼犬 冻干 充电宝 快充 磁吸 降噪 钢化膜 阔腿裤 九分裤
    七分裤 打底裤 打底衫 防晒衣 雪纺 连帽 高腰 加绒 显瘦 显白 哑光 控油 唇釉 玻尿酸 烟酰胺 卸妆水 洗衣凝珠 拉拉裤
    空气炸锅 破壁机 扫地机器人
""")
"""Common words of titles that the segmenter splits, or joins to a neighbor. They are extracted before segmentation."""
